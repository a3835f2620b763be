"""The smoke test, which a stage must pass before it gets its name."""
