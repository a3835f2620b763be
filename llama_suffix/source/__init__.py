"""Upstream's source for a pin: fetched once into the per-user cache, and verified."""
