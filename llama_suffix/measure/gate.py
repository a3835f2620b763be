"""The gate: checks that the candidate is as fast as stock or an earlier build, with the same model, flags and MTP."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from llama_suffix.core.project import Project
from llama_suffix.llama.flags import DRAFT_SAMPLING, MTP, drafter_family
from llama_suffix.measure import tested_servers
from llama_suffix.measure.definitions import GateDefinition, MeasureRequest
from llama_suffix.measure.metrics import TimedWorkloads, acceptance, decode_speed, prompt_speed
from llama_suffix.measure.reply_check import first_differences, judge_replies
from llama_suffix.measure.results import GateResult, Side
from llama_suffix.measure.runner import Arm, Runner, balanced_order
from llama_suffix.measure.runs import OVERALL, Launch, Run
from llama_suffix.measure.standing import gate_standing
from llama_suffix.measure.stopping_rule import ACCEPTANCE, DECODE, Decision, LaunchMetrics, StoppingRule
from llama_suffix.setups import SetupChoice, resolve_setup

BASELINE, CANDIDATE = "baseline", "candidate"

_PLAIN = "plain"
_SAME_BINARY = "The baseline and the candidate are the same binary, so this shows only the machine's noise."


def gate(
    project: Project,
    request: MeasureRequest,
    baseline: str | None = None,
    margin: float | None = None,
    *,
    in_a_line: bool = False,
) -> GateResult:
    own = project.config.gate
    rule = request.defined(project, GateDefinition, "gate", launches=own.launches, margin=margin or own.margin)
    runner = Runner(project, "gate", request, rule)
    setup, stock = runner.setup, tested_servers.baseline(project, baseline, runner.setup, runner.binary)
    # b10488 lacks that flag, and greedy requests ignore it.
    flags = setup.runnable(setup.flags.as_stock().without(DRAFT_SAMPLING.__eq__).with_drafters(setup.model_drafters))
    facts = {"Baseline": stock.description, "Candidate": runner.binary.description, "Flags": flags.public()}
    # A drafter that does not run is for the verdict, and no reason to stop.
    arms = [Arm(BASELINE, stock, flags, is_checked=False), Arm(CANDIDATE, runner.binary, flags, is_checked=False)]

    def extends(run: Run) -> bool:
        return run.outcome == "inconclusive" and run.last_round() < rule.launches

    most = rule.in_a_line(project) if in_a_line else rule.launches
    with runner.measuring(arms, facts, extends, 2 * most):
        result = _run(runner, rule, most)
        runner.publish(result, result.verdict)
    return result


def earlier_verdict(project: Project, choice: SetupChoice) -> str | None:
    """That of a gate which lets measuring go on, so that a line which is run again does not repeat it."""
    ours = tested_servers.candidate(project, choice.candidate)
    standing = gate_standing(project, ours.fingerprint, resolve_setup(project, choice, ours.known_flags))
    return standing.reason if standing.state in ("pass", "inconclusive") else None


def _run(runner: Runner, rule: StoppingRule, most: int) -> GateResult:
    done: dict[str, list[Launch]] = {BASELINE: [], CANDIDATE: []}
    stock, ours = done.values()
    judge = partial(judge_replies, earlier=stock, candidates=ours, workloads=runner.workloads)
    for number in range(1, most + 1):
        # A verdict always follows a launch of the baseline, which has by then checked all the candidate's replies.
        for arm in balanced_order(runner.arms, number):
            done[arm.name].append(runner.launch(arm, number, epilogue=judge if arm.name == BASELINE else None))
        if faults := find_faults(stock, ours):
            decision = Decision(verdict="fail", bounds=None, reasons=faults)
            break
        if rule.looks_at(number) and (decision := rule.decide(*_launch_metrics(stock, ours))).verdict != "inconclusive":
            break
    return _result(runner, rule.margin, stock, ours, decision)


def find_faults(stock: Sequence[Launch], ours: Sequence[Launch]) -> list[str]:
    """The faults that fail a candidate, however fast it is."""
    faults = [fault for launch in stock for fault in launch.judged.values() if fault]
    for theirs, mine in zip(stock, ours, strict=True):
        if Counter(mine.backend) != Counter(theirs.backend):
            faults.append(f"The candidate runs on {mine.devices}, the baseline on {theirs.devices}.")
        if drafter_family(_mode(theirs)) not in (_PLAIN, drafter_family(_mode(mine))):
            drafter = "MTP" if _mode(theirs) == MTP else _mode(theirs)
            faults.append(f"The candidate does not draft with {drafter}, and the baseline does.")
        if mine.skipped != theirs.skipped:
            faults.append("The candidate and the baseline do not have room for the same prompts.")
    return list(dict.fromkeys(faults))


def _mode(launch: Launch) -> str:
    """The model that really drafted."""
    drafters = [name for name in (MTP, *launch.drafters) if name in launch.drafters and name.startswith("draft-")]
    return drafters[0] if drafters and any(sample.drafted for sample in launch.samples) else _PLAIN


def _launch_metrics(stock: Sequence[Launch], ours: Sequence[Launch]) -> tuple[list[LaunchMetrics], list[LaunchMetrics]]:
    timed = TimedWorkloads([*stock, *ours]).required()

    def of(launch: Launch) -> LaunchMetrics:
        metrics = {DECODE: timed.values(decode_speed, [launch])[0]}
        metrics["overall prompt speed"] = timed.values(prompt_speed, [launch])[0]
        for name in timed.workloads if len(timed.workloads) > 1 else []:
            metrics[f"decode speed on {name}"] = timed.values(decode_speed, [launch], name)[0]
            metrics[f"prompt speed on {name}"] = timed.values(prompt_speed, [launch], name)[0]
        if (share := timed.values(acceptance, [launch])[0]) >= 0:  # NaN when nothing was drafted
            metrics[ACCEPTANCE] = max(share, 1e-3)
        return metrics

    return [of(launch) for launch in stock], [of(launch) for launch in ours]


def _result(runner: Runner, margin: float, stock: list[Launch], ours: list[Launch], decision: Decision) -> GateResult:
    timed = TimedWorkloads([*stock, *ours])
    ratios = {name: timed.ratios(stock, ours, name) for name in timed.rows}
    baseline, candidate = (
        Side(path=str(arm.binary.path), source=arm.binary.source, build=launches[0].build, devices=launches[0].devices)
        for arm, launches in zip(runner.arms, (stock, ours), strict=True)
    )
    facts = runner.run.facts | {"Devices": baseline.devices}
    for name, side in {"Baseline": baseline, "Candidate": candidate}.items():
        facts[name] += f" ({side.build})" if side.build else ""
    same_binary = len({arm.binary.fingerprint for arm in runner.arms}) == 1
    return GateResult(
        run=runner.run.name,
        facts=facts,
        notes=[*_notes(runner, stock[0]), *[_SAME_BINARY] * same_binary, *runner.notes(), *timed.notes()],
        **dict(decision),
        mode=_mode(stock[0]),
        margin=margin,
        launches=len(stock),
        baseline=baseline,
        candidate=candidate,
        same_binary=same_binary,
        overall=ratios.pop(OVERALL, None),
        workloads=ratios,
        differences=first_differences(stock[0], ours[0]),
        cells=[*timed.cells(stock), *timed.cells(ours, stock)],
    )


def _notes(runner: Runner, stock: Launch) -> list[str]:
    notes = []
    if own := [name for name in runner.setup.model_drafters if name != MTP]:
        notes.append(f"Both servers ran the set-up's {', '.join(own)}.")
    elif not runner.setup.has_mtp:
        notes.append("The model has no MTP head, so it was gated on plain decoding.")
    elif _mode(stock) == _PLAIN:
        notes.append("The baseline did not draft with the model's MTP head, so this compares plain decoding.")
    # Of these, nothing but the version tells what they are.
    is_taken_for_stock = runner.arms[0].binary.source in ("user", "llama-swap") and not runner.arms[0].binary.profile
    tag, pin = tested_servers.baseline_tag(runner.project), runner.project.pin
    number, _, commit = stock.build.partition("-")
    is_as_expected = number == tag if tag else bool(commit) and (pin.commit or "").startswith(commit)
    if is_taken_for_stock and not is_as_expected:
        notes.append(f"The baseline reports the version {stock.build or '(none)'}, and not {tag or pin.name}.")
    return notes
