"""Compares the candidate's replies with the baseline's: where they first differ, and whether they are garbage."""

from collections.abc import Mapping, Sequence

from llama_suffix.llama.client import GREEDY, Client
from llama_suffix.measure.metrics import Launches
from llama_suffix.measure.results import Difference
from llama_suffix.measure.runs import Launch, Sample
from llama_suffix.measure.workloads import Workload, prompts_of

# Rounding only swaps tokens that are nearly equally likely. One outside the baseline's ten likeliest, or 20 times
# less likely than its first choice, has another cause.
PROBING, _PLAUSIBLE_LOG_GAP = GREEDY | {"n_probs": 10}, 3.0
_IMPLAUSIBLE_LIMIT = 3
_PROBES_AT_START, _PROBES_SPREAD = 4, 8
_LOOP_LENGTH, _LOOP_TOKENS = 32, 3
_EXCERPT = 40


def first_differences(baseline: Launch, candidate: Launch) -> list[Difference]:
    """In each workload."""
    differences: dict[str, Difference] = {}
    for stock, ours in _pairs(baseline, [candidate]):
        if ours.workload not in differences:
            start, token = common_length(stock.text, ours.text), common_length(stock.tokens, ours.tokens)
            theirs, mine = (each.text[start : start + _EXCERPT] for each in (stock, ours))
            differences[ours.workload] = Difference(ours.workload, ours.turn, token, theirs, mine)
    return list(differences.values())


def judge_replies(
    client: Client, baseline: Launch, earlier: Launches, candidates: Launches, workloads: Sequence[Workload]
) -> None:
    """Have the running baseline read each new reply that differs from its own. This works in any language."""
    known = {reply for launch in earlier for reply in launch.judged}
    by_name = {workload.name: workload for workload in workloads}
    for stock, ours in _pairs(baseline, candidates):
        if ours.reply_digest not in known | baseline.judged.keys():
            fault = fault_in(client, prompts_of(by_name[ours.workload], client)[ours.turn], stock.tokens, ours.tokens)
            where = f"The candidate writes garbage on {ours.workload}"
            baseline.judged[ours.reply_digest] = fault and f"{where}: {fault}."


def exchange_replies(
    client: Client, launch: Launch, workloads: Sequence[Workload], judge: str, first_round: Launches
) -> None:
    """In a benchmark's first round each arm answers greedily, and in the second the `judge` reads those replies."""
    if launch.round != 1 and (launch.arm, launch.round) != (judge, 2):
        return
    prompts = {each.name: prompt for each in workloads if (prompt := prompts_of(each, client).get(1))}
    if launch.round == 1:
        asked = (each for each in workloads if each.name in prompts)
        launch.replies = {w.name: client.complete(prompts[w.name], w.max_tokens, cached=False).tokens for w in asked}
        return
    own = next(each.replies for each in first_round if each.arm == judge)
    for other in (each for each in first_round if each.arm != judge and each.replies.keys() & own.keys()):
        differing = [name for name in own if other.replies.get(name, own[name]) != own[name]]
        found = {name: fault_in(client, prompts[name], own[name], other.replies[name]) for name in differing}
        launch.faults[other.arm] = [f"garbage on {name}: {fault}" for name, fault in found.items() if fault]


def _pairs(baseline: Launch, candidates: Launches) -> list[tuple[Sample, Sample]]:
    """The replies that differ, each with the baseline's reply to the same prompt."""
    stock = {(sample.workload, sample.turn): sample for sample in baseline.samples}
    ours = [sample for launch in candidates for sample in launch.samples if (sample.workload, sample.turn) in stock]
    pairs = [(stock[sample.workload, sample.turn], sample) for sample in ours]
    return [(theirs, sample) for theirs, sample in pairs if theirs.tokens != sample.tokens]


def fault_in(client: Client, prompt: list[int], stock: list[int], ours: list[int]) -> str | None:
    if not ours:
        return "its reply is empty"
    start = common_length(stock, ours)
    step = max((len(ours) - start) // _PROBES_SPREAD, 1)
    places = sorted({*range(start, min(start + _PROBES_AT_START, len(ours))), *range(len(ours) - 1, start, -step)})
    probes = {place: client.complete(prompt + ours[:place], 1, cached=True, sampling=PROBING) for place in places}
    implausible = sum(not is_plausible(each, ours[place]) for place in places for each in probes[place].chances[:1])
    # Any model continues a loop once it has begun, so in a reply that loops, one implausible token is enough.
    loops = _ends_in_a_loop(ours) and not _ends_in_a_loop(stock)
    if implausible and (loops or implausible >= min(_IMPLAUSIBLE_LIMIT, len(places))):
        return f"the baseline finds {implausible} of {len(places)} sampled tokens implausible, from token {start} on"
    return None


def is_plausible(chances: Mapping[int, float], token: int) -> bool:
    # The server gives no chances for a token that ends inside a character.
    return not chances or (token in chances and max(chances.values()) - chances[token] < _PLAUSIBLE_LOG_GAP)


def _ends_in_a_loop(tokens: list[int]) -> bool:
    return len(tokens) >= _LOOP_LENGTH and len(set(tokens[-_LOOP_LENGTH:])) <= _LOOP_TOKENS


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = zip(one, other, strict=False)
    return next((place for place, (a, b) in enumerate(pairs) if a != b), min(len(one), len(other)))
