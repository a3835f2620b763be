"""The order in which arms are launched."""

from collections.abc import Sequence


def balanced_order(arms: Sequence[str], round_number: int) -> list[str]:
    """Every second round mirrors the one before, which cancels steady drift. Rounds count from 1."""
    shift = (round_number - 1) // 2 % len(arms) if len(arms) > 2 else 0
    order = [*arms[shift:], *arms[:shift]]
    return order if round_number % 2 else order[::-1]
