"""Builds, proves and maintains a llama.cpp server with suffix decoding."""
