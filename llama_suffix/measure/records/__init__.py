"""Saved runs, and what they say about a binary."""
