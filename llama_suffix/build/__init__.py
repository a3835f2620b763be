"""From the work tree to a smoke-tested stage."""
