"""A workload as the token prompts that fit one running server."""

from dataclasses import asdict

from llama_suffix.llama.client import Client
from llama_suffix.measure.launches.workloads import Turn, Workload, filled

Prompts = dict[int, list[int]]  # tokens by turn


def prompts_of(workload: Workload, client: Client) -> Prompts:
    """The tokens of each turn that fits the context together with its reply."""
    if workload.fill_to + workload.max_tokens > client.context:
        return {}
    lines = _filler_lines(workload, client) if workload.fill_to else 0
    turns = (filled(turn, lines) if workload.fill_to else turn for turn in workload.turns)
    prompts = {number: _tokens(turn, client) for number, turn in enumerate(turns, 1)}
    return {turn: tokens for turn, tokens in prompts.items() if len(tokens) + workload.max_tokens < client.context}


def _filler_lines(workload: Workload, client: Client) -> int:
    bare, lines = len(_tokens(filled(workload.turns[0], 0), client)), 100
    for _ in range(2):
        per_line = max(len(_tokens(filled(workload.turns[0], lines), client)) - bare, 1) / lines
        lines = max(int((workload.fill_to - bare) / max(per_line, 1)), 1)
    return lines


def _tokens(turn: Turn, client: Client) -> list[int]:
    return client.tokenize_chat([asdict(message) for message in turn])
