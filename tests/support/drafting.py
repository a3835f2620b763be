"""Requests to a real server that drafts."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from support.tiny_variants import FIRST_WORD

SUFFIX = ("--spec-type", "suffix")
WITH_MTP = ("--spec-type", "suffix,draft-mtp")
EAGER = ("--spec-suffix-policy", "fixed", "--spec-suffix-max-factor", "64")
EAGER += ("--spec-suffix-beside-n-max", "255", "--spec-suffix-beside-match-len", "1")
# With these, the size of a batch does not change the rounding.
EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-tb", 1)
PROMPTS = [[1, 300 + n, 400, 500 + n] for n in range(3)]


def has_flag(server_program, flag):
    return flag.encode() in subprocess.check_output([server_program, "--help"])


def default_window(server):
    """It is wider where llama.cpp can replay the recurrence. The server must log with `-lv 4` or more."""
    return 31 if "rolled back by a replay" in server.log_text() else 7


def complete(server, prompt, count, **options):
    request = {"prompt": prompt, "n_predict": count, "temperature": 0, "return_tokens": True, "cache_prompt": False}
    reply = server.ask("/completion", request | options, timeout=120)
    timings = reply["timings"]
    return reply | {"drafted": timings.get("draft_n", 0), "accepted": timings.get("draft_n_accepted", 0)}


def complete_all(server, prompts, count):
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: complete(server, prompt, count), prompts))


def slots(server):
    return server.session.get(f"{server.url}/slots").json()


def statistics(server):
    return slots(server)[0]["speculative_suffix"]


def token_file(path, tokens):
    np.asarray(tokens, dtype=np.int32).tofile(path)
    return path


def with_errors(tokens, every):
    return [FIRST_WORD if n % every == every - 1 else token for n, token in enumerate(tokens)]
