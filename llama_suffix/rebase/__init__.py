"""Moves the series, and then the pin, to another upstream tag."""
