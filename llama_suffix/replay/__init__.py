"""Predicts the drafter's gain on recorded conversations, with no model and no GPU."""
