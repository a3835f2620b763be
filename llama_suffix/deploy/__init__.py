"""Putting a stage into service behind llama-swap."""
