"""Working beside a live llama-swap without harming what it serves."""
