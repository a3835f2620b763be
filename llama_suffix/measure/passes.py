"""One pass of a running server over a workload, with the timings of each request."""

import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from llama_suffix.core import fingerprints
from llama_suffix.llama.client import GREEDY, Client, Completion
from llama_suffix.llama.server import ServerFailure
from llama_suffix.measure.runs import Launch, Phase, Sample
from llama_suffix.measure.workloads import Prompts, Workload, prompts_of
from llama_suffix.setups import Setup

_SEEDS = 8
_NOT_TEXT = "produced output that does not match"  # what the server says to a reply that is not UTF-8


def timed_pass(
    client: Client,
    setup: Setup,
    workload: Workload,
    prompts: Prompts,
    phase: Phase,
    launch: Launch,
    seed: int | None,
) -> Iterator[Sample]:
    """With no seed it is the gate's, which is greedy and keeps the replies."""
    is_gate = seed is None
    for position, (turn, prompt) in enumerate(prompts.items()):
        # A repeat gets another seed, as it would in service. Later turns use the prompt cache, as real ones do.
        own_seed = zlib.crc32(f"{seed} {workload.name} {turn} {phase}".encode()) >> 2
        asked = setup.sampling(workload.turns[turn - 1].sampling)
        tries = [GREEDY] if is_gate else [asked | {"seed": own_seed + each} for each in range(_SEEDS)]
        ask = partial(client.complete, prompt, workload.max_tokens, cached=phase == "warm" or position > 0)
        reply, wall_ms = _first_text(ask, tries, launch)
        timings = reply.timings
        yield Sample(
            attempt=launch.attempt,
            workload=workload.name,
            turn=turn,
            phase=phase,
            prompt_n=timings.prompt_n,
            prompt_ms=timings.prompt_ms,
            # Builds differ on whether they count the first token, so the count is taken from their rate.
            decode_n=round(timings.predicted_per_second * timings.predicted_ms / 1000),
            decode_ms=timings.predicted_ms,
            wall_ms=wall_ms,
            drafted=timings.draft_n,
            accepted=timings.draft_n_accepted,
            reply_digest=fingerprints.of_values(workload.name, turn, reply.tokens)[:16],
            temperature=round(max(reply.temperature, 0), 3),
            tokens=reply.tokens if is_gate else [],
            text=reply.content if is_gate else "",
        )


def _first_text(ask: Callable[..., Completion], tries: Sequence[object], launch: Launch) -> tuple[Completion, float]:
    """The first reply that is valid text, and the milliseconds that the client waited for it."""
    started = time.perf_counter()
    try:
        return ask(sampling=tries[0]), (time.perf_counter() - started) * 1000
    except ServerFailure as failure:
        if _NOT_TEXT not in failure.summary or len(tries) == 1:
            raise
    launch.skipped.append("A sampled reply was not valid text, so it was asked for again with another seed.")
    return _first_text(ask, tries[1:], launch)


def fitting_prompts(client: Client, workload: Workload, launch: Launch) -> Prompts:
    prompts = prompts_of(workload, client)
    if left_out := len(workload.turns) - len(prompts):
        what = f"{left_out} of the {len(workload.turns)} turns of {workload.name}" if prompts else workload.name
        launch.skipped.append(f"Left out {what}: too long for the context of {client.context} tokens.")
    return prompts
