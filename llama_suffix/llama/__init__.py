"""One llama-server: its files, flags, launch, requests, devices and model."""
