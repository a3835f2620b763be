"""What a machine lacks for a profile, and how to get it. Nothing is installed."""
