"""From timed requests to means, ratios and verdicts. Nothing here starts a server."""
