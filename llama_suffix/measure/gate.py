"""The gate: checks that the candidate is as fast as stock or an earlier build, with the same model, flags and MTP."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.llama.flags import DRAFT_SAMPLING, MTP, Flags, drafter_family
from llama_suffix.measure import tested_servers
from llama_suffix.measure.definitions import GateDefinition, MeasureRequest
from llama_suffix.measure.metrics import TimedWorkloads, acceptance, decode_speed, prompt_speed
from llama_suffix.measure.output import publish
from llama_suffix.measure.reply_check import first_differences, judge_replies
from llama_suffix.measure.results import GateResult, Side, SpeedRatios
from llama_suffix.measure.runner import Arm, Runner, RunPlan, balanced_order, measuring
from llama_suffix.measure.runs import OVERALL, Launch, Run
from llama_suffix.measure.stopping_rule import ACCEPTANCE, DECODE, Decision, LaunchMetrics, StoppingRule
from llama_suffix.measure.workloads import load_workloads
from llama_suffix.setups import Setup, as_stock, model_drafters, resolve_setup
from llama_suffix.swap.reservation import restore_after_kill

BASELINE, CANDIDATE = "baseline", "candidate"

_PLAIN = "plain"
_SAME_BINARY = "The baseline and the candidate are the same binary, so this shows only the machine's noise."


def gate(
    project: Project, request: MeasureRequest, baseline: str | None = None, margin: float | None = None
) -> GateResult:
    restore_after_kill(project)
    settings = project.config.gate
    definition = request.defined(
        project, GateDefinition, "gate", launches=settings.launches, margin=margin or settings.margin
    )
    rule = StoppingRule(definition.launches, definition.margin, definition.detail_margin, definition.acceptance_margin)
    workloads = load_workloads(project, definition.workloads, max_tokens=definition.max_tokens)
    ours = tested_servers.candidate(project, request.candidate)
    setup = resolve_setup(project, request.choice)
    stock = tested_servers.baseline(project, baseline, setup, ours)
    flags = gate_flags(setup)
    facts = {"Baseline": stock.description, "Candidate": ours.description, "Flags": flags.public()}
    plan = RunPlan(
        "gate", setup, ours, [Arm(BASELINE, stock, flags), Arm(CANDIDATE, ours, flags)], workloads, facts=facts
    )

    def extends(run: Run) -> bool:
        return run.header.outcome == "inconclusive" and run.last_round() < rule.launches

    with measuring(project, plan, yes=request.yes, fresh=request.fresh, extends=extends) as runner:
        result = _run(runner, rule)
        publish(project, runner.run, result, result.verdict)
    return result


def gate_flags(setup: Setup) -> Flags:
    """The set-up's draft model or else MTP, and none of the flags that only the patched server knows."""
    flags = as_stock(setup.flags).without(DRAFT_SAMPLING.__eq__)  # b10488 lacks it, and greedy requests ignore it
    return setup.runnable(flags.with_drafters(model_drafters(setup.flags) or [MTP]))


def _run(runner: Runner, rule: StoppingRule) -> GateResult:
    arms = {arm.name: arm for arm in runner.plan.arms}
    done: dict[str, list[Launch]] = {BASELINE: [], CANDIDATE: []}
    stock, ours = done.values()
    judge = partial(judge_replies, earlier=stock, candidates=ours, workloads=runner.plan.workloads)
    decision = None
    for round_number in range(1, rule.launches + 1):
        # A verdict always follows a launch of the baseline, which has by then checked all the candidate's replies.
        for name in balanced_order(list(arms), round_number):
            done[name].append(runner.launch(arms[name], round_number, epilogue=judge if name == BASELINE else None))
        if faults := find_faults(stock, ours):
            return _result(runner, rule, stock, ours, None, faults)
        if rule.looks_at(round_number):
            decision = rule.decide(*_launch_metrics(stock, ours))
            if decision.verdict != "inconclusive":
                break
    return _result(runner, rule, stock, ours, decision, [])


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
    timed = TimedWorkloads([*stock, *ours])
    if not timed.workloads:
        raise Failure("The model ended every reply at once, so there is nothing to time.", "Check its chat template.")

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


def _result(
    runner: Runner,
    rule: StoppingRule,
    stock: list[Launch],
    ours: list[Launch],
    decision: Decision | None,
    faults: list[str],
) -> GateResult:
    timed = TimedWorkloads([*stock, *ours])
    ratios = {
        name: SpeedRatios(
            decode=timed.ratio(decode_speed, stock, ours, name), prompt=timed.ratio(prompt_speed, stock, ours, name)
        )
        for name in timed.rows
    }
    baseline, candidate = (
        Side(path=str(arm.binary.path), source=arm.binary.source, build=launches[0].build, devices=launches[0].devices)
        for arm, launches in zip(runner.plan.arms, (stock, ours), strict=True)
    )
    facts = runner.run.header.facts | {"Devices": baseline.devices}
    for name, side in {"Baseline": baseline, "Candidate": candidate}.items():
        facts[name] += f" ({side.build})" if side.build else ""
    same_binary = len({arm.binary.fingerprint for arm in runner.plan.arms}) == 1
    return GateResult(
        run=runner.run.name,
        facts=facts,
        notes=[*_notes(runner, stock[0]), *[_SAME_BINARY] * same_binary, *runner.notes(), *timed.notes()],
        verdict=decision.verdict if decision else "fail",
        reasons=decision.reasons if decision else faults,
        mode=_mode(stock[0]),
        margin=rule.margin,
        launches=len(stock),
        more_launches=decision.more_launches if decision else None,
        bounds=decision.bounds if decision else None,
        baseline=baseline,
        candidate=candidate,
        same_binary=same_binary,
        overall=ratios.pop(OVERALL, None),
        workloads=ratios,
        differences=first_differences(stock[0], ours[0]),
        cells=timed.cells(stock) + timed.cells(ours, stock),
    )


def _notes(runner: Runner, stock: Launch) -> list[str]:
    notes = []
    if own := [name for name in model_drafters(runner.plan.setup.flags) if name != MTP]:
        notes.append(f"Both servers ran the set-up's {', '.join(own)}.")
    elif not runner.plan.setup.has_mtp:
        notes.append("The model has no MTP head, so it was gated on plain decoding.")
    elif _mode(stock) == _PLAIN:
        notes.append("The baseline did not draft with the model's MTP head, so this compares plain decoding.")
    tag, pin = tested_servers.baseline_tag(runner.project), runner.project.pin
    number, _, commit = stock.build.partition("-")
    is_as_expected = number == tag if tag else bool(commit) and (pin.commit or "").startswith(commit)
    if runner.plan.arms[0].binary.taken_for_stock and not is_as_expected:
        notes.append(f"The baseline reports the version {stock.build or '(none)'}, and not {tag or pin.name}.")
    return notes
