"""llama-swap: its config, its API, and reserving the cards that it serves from."""
