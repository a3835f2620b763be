"""The passes over the weights that a real server makes, read from its log."""

import random
import re
from collections import Counter
from typing import NamedTuple

from llama_suffix.llama.environment import inherited_environment
from llama_suffix.llama.server import serve

from support.lab import wait_for
from support.tiny_variants import FIRST_WORD, LAST_WORD

DEFAULT_SLOTS = 4

_TOKEN = re.compile(r"seq_id = \[([.\d]+)\], output = (\d)")


class Step(NamedTuple):
    slots: tuple  # the number of tokens of each, in the order of the batch
    passes: tuple  # the number of tokens in each


def steps_of(program, model, flags, log, busy=DEFAULT_SLOTS):
    """A request holds many prompts, so which slots are busy does not depend on timing."""
    prompts = _prompts(4 * busy)
    at_once = busy if busy < DEFAULT_SLOTS else len(prompts)
    slots = ["-np", busy, "-kvu"] if busy > DEFAULT_SLOTS else []
    flags = [*map(str, [*flags, *slots, "-c", 4096, "-t", 1, "-tb", 1, "-lv", 5, "--cache-ram", 0])]
    with serve(program, model, flags, log, env=inherited_environment() | {"LLAMA_BATCH_DEBUG": "1"}) as server:
        for first in range(0, len(prompts), at_once):
            body = {"prompt": prompts[first : first + at_once], "n_predict": 160, "temperature": 0}
            body |= {"ignore_eos": True, "cache_prompt": False}
            server.session.post(f"{server.url}/completion", json=body, timeout=300).raise_for_status()
        wait_for(lambda: server.log_text().count("stop processing") >= len(prompts))
        return list(_steps(server.log_text()))


def _prompts(count):
    """Some come again, so that one slot can copy an earlier reply while its neighbour cannot."""
    chance = random.Random(1)
    pool = [chance.choices(range(FIRST_WORD, LAST_WORD), k=chance.choice([3, 20])) for _ in range(count // 2)]
    return chance.choices(pool, k=count)


def _steps(log):
    for decode in log.split("n_batch (effective)")[1:]:
        # The model's batch comes first. Those after it are MTP's.
        batch, *passes = map(_TOKEN.findall, decode.split("input batch info")[1].split("added ubatch to split"))
        if all(output == "1" for _, output in batch):  # so it holds no prompt
            yield Step(tuple(Counter(slot.strip(".") for slot, _ in batch).values()), tuple(map(len, passes)))
