"""Set-ups: the model, flags and environment that a server is run with."""
