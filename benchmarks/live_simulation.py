"""How often the interval of `invoke live` holds the true gain, by seeded simulation of traffic.

python benchmarks/live_simulation.py [--trials 2000]
"""

import argparse
import zlib
from dataclasses import dataclass
from functools import cache

import numpy as np

from llama_suffix.measure.intervals import TAIL_95
from llama_suffix.measure.live import Group, contrast_of

SUMS = 64
LONGEST = 32768


@dataclass(frozen=True)
class Traffic:
    name: str
    length_spread: float  # the standard deviation of log length, around 150 tokens
    copying: float  # the share of requests that the drafter makes up to four times as fast
    long_ones_copy: bool = False
    noise: float = 0.2  # of log speed, between requests


TRAFFIC = [
    Traffic("similar lengths", 0.4, 0.3),
    Traffic("unequal lengths", 1.3, 0.3),
    Traffic("very unequal lengths", 2.0, 0.3),
    Traffic("very unequal, the long ones gain", 2.0, 0.3, long_ones_copy=True),
    Traffic("very unequal, no gain", 2.0, 0),
]


def requests(chance: np.random.Generator, traffic: Traffic, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tokens of each request, with its microseconds on stock's path and with the drafter."""
    tokens = np.clip(chance.lognormal(np.log(150), traffic.length_spread, count), 1, LONGEST).round()
    slowed_by_context = 1 + tokens / LONGEST / 2
    stock = tokens * 25_000 * slowed_by_context * chance.lognormal(0, traffic.noise, count)
    copies = chance.random(count) < traffic.copying * (np.where(tokens > 1000, 2, 0.3) if traffic.long_ones_copy else 1)
    return tokens, stock, stock / np.where(copies, chance.uniform(1, 4, count), 1)


@cache
def true_gain(traffic: Traffic) -> float:
    _, stock, suffix = requests(np.random.default_rng(0), traffic, 4_000_000)
    return float(stock.sum() / suffix.sum())


def counted(tokens: np.ndarray, microseconds: np.ndarray) -> Group:
    """As the server keeps them."""
    places = np.arange(len(tokens)) % SUMS
    sums = [np.bincount(places, each).astype(int).tolist() for each in (tokens, microseconds)]
    return Group(requests=len(tokens), spells=len(tokens), tokens=sums[0], microseconds=sums[1])


def coverage(traffic: Traffic, count: int, share: float, trials: int) -> tuple[float, float]:
    """The share of the intervals that hold the truth, and how far the median one reaches above its estimate."""
    chance = np.random.default_rng(zlib.crc32(f"{traffic.name} {count} {share}".encode()))
    bounds = []
    for _ in range(trials):
        tokens, stock, suffix = requests(chance, traffic, count)
        drawn = chance.random(count) < share
        if contrast := contrast_of(counted(tokens[drawn], stock[drawn]), counted(tokens[~drawn], suffix[~drawn])):
            bounds.append(contrast.bounds(TAIL_95))
    low, high = np.array(bounds).T
    truth = true_gain(traffic)
    return float(np.mean((low <= truth) & (truth <= high))), float(np.median(np.sqrt(high / low)) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000, help="simulated comparisons a cell")
    trials = parser.parse_args().trials
    columns = [(40, 0.5), (200, 0.2), (200, 0.5), (2000, 0.2), (20000, 0.2)]
    print(f"| Traffic | True gain | {' | '.join(f'{count:,} requests, share {share}' for count, share in columns)} |")
    print(f"|{'---|' * (len(columns) + 2)}")
    for traffic in TRAFFIC:
        cells = ["{:.1%} (±{:.0%})".format(*coverage(traffic, count, share, trials)) for count, share in columns]
        print(f"| {traffic.name} | {true_gain(traffic):.2f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
