"""The gate: is the candidate as good as stock, with the same model, flags and MTP?"""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from llama_suffix.errors import Failure
from llama_suffix.measure import binaries
from llama_suffix.measure.definitions import GateDefinition, Request
from llama_suffix.measure.figures import Scope, acceptance, decode_speed, prompt_speed
from llama_suffix.measure.flags import MTP, Flags
from llama_suffix.measure.publish import publish
from llama_suffix.measure.records import Launch, Run
from llama_suffix.measure.replies import first_differences, judge_replies
from llama_suffix.measure.results import GateResult, Side, SpeedRatios
from llama_suffix.measure.rule import ACCEPTANCE, DECODE, Decision, Figures, Rule, balanced_order
from llama_suffix.measure.session import Arm, Plan, Session, measuring
from llama_suffix.measure.setups import Setup, resolve_setup
from llama_suffix.measure.workloads import OVERALL, load_workloads
from llama_suffix.project import Project
from llama_suffix.swap.guard import restore_after_kill

BASELINE, CANDIDATE = "baseline", "candidate"


def gate(project: Project, request: Request, baseline: str | None = None, margin: str | None = None) -> GateResult:
    restore_after_kill(project)
    settings = project.config.gate
    definition = request.defined(
        project, GateDefinition, "gate", launches=settings.launches, margin=margin or settings.margin
    )
    rule = Rule(definition.launches, definition.margin, definition.detail_margin, definition.acceptance_margin)
    workloads = load_workloads(project, definition.workloads, max_tokens=definition.max_tokens)
    setup = resolve_setup(project, request.choice)
    ours = binaries.candidate(project, request.candidate)
    stock = binaries.baseline(project, baseline, setup, ours)
    flags = gate_flags(setup)
    facts = {"Baseline": stock.description, "Candidate": ours.description, "Flags": flags.public()}
    plan = Plan("gate", setup, ours, [Arm(BASELINE, stock, flags), Arm(CANDIDATE, ours, flags)], workloads, facts=facts)

    def extends(run: Run) -> bool:
        return run.header.outcome == "inconclusive" and max(each.round for each in run.attempts()) < rule.launches

    with measuring(project, plan, yes=request.yes, fresh=request.fresh, extends=extends) as session:
        result = _run(session, rule)
        publish(project, session.run, result, result.verdict)
    return result


def gate_flags(setup: Setup) -> Flags:
    """MTP alone, and none of the flags that only the patched server knows."""
    flags = setup.flags.without(lambda name: name.startswith(("--spec-suffix-", "--no-spec-suffix-")))
    return setup.runnable(flags.with_drafters([MTP]))


def _run(session: Session, rule: Rule) -> GateResult:
    arms = {arm.name: arm for arm in session.plan.arms}
    done: dict[str, list[Launch]] = {BASELINE: [], CANDIDATE: []}
    stock, ours = done.values()
    judge = partial(judge_replies, earlier=stock, candidates=ours, workloads=session.plan.workloads)
    decision = None
    for round_number in range(1, rule.launches + 1):
        # Each look follows a launch of the baseline, which has by then read all that the candidate wrote.
        for name in balanced_order(list(arms), round_number):
            done[name].append(session.launch(arms[name], round_number, epilogue=judge if name == BASELINE else None))
        if faults := find_faults(stock, ours):
            return _result(session, rule, stock, ours, None, faults)
        if rule.looks_at(round_number):
            decision = rule.decide(*_figures(stock, ours))
            if decision.verdict != "inconclusive":
                break
    return _result(session, rule, stock, ours, decision, [])


def find_faults(stock: Sequence[Launch], ours: Sequence[Launch]) -> list[str]:
    """What fails a candidate whatever its speed."""
    faults = [fault for launch in stock for fault in launch.judged.values() if fault]
    for theirs, mine in zip(stock, ours, strict=True):
        if Counter(mine.backend) != Counter(theirs.backend):
            faults.append(f"The candidate runs on {mine.devices}, the baseline on {theirs.devices}.")
        if _drafts_with_mtp(theirs) and not _drafts_with_mtp(mine):
            faults.append("The candidate does not draft with MTP, and the baseline does.")
        if mine.skipped != theirs.skipped:
            faults.append("The candidate and the baseline do not have room for the same prompts.")
    return list(dict.fromkeys(faults))


def _drafts_with_mtp(launch: Launch) -> bool:
    return MTP in launch.drafters and any(sample.drafted for sample in launch.samples)


def _figures(stock: Sequence[Launch], ours: Sequence[Launch]) -> tuple[list[Figures], list[Figures]]:
    scope = Scope([*stock, *ours])
    if not scope.workloads:
        raise Failure("The model ended every reply at once, so there is nothing to time.", "Check its chat template.")

    def of(launch: Launch) -> Figures:
        figures = {DECODE: scope.values(decode_speed, [launch])[0]}
        figures["overall prompt speed"] = scope.values(prompt_speed, [launch])[0]
        for name in scope.workloads if len(scope.workloads) > 1 else []:
            figures[f"decode speed on {name}"] = scope.values(decode_speed, [launch], name)[0]
            figures[f"prompt speed on {name}"] = scope.values(prompt_speed, [launch], name)[0]
        if (share := scope.values(acceptance, [launch])[0]) >= 0:  # NaN when nothing was drafted
            figures[ACCEPTANCE] = max(share, 1e-3)
        return figures

    return [of(launch) for launch in stock], [of(launch) for launch in ours]


def _result(
    session: Session, rule: Rule, stock: list[Launch], ours: list[Launch], decision: Decision | None, faults: list[str]
) -> GateResult:
    scope = Scope([*stock, *ours])
    ratios = {
        name: SpeedRatios(
            decode=scope.ratio(decode_speed, stock, ours, name), prompt=scope.ratio(prompt_speed, stock, ours, name)
        )
        for name in scope.rows
    }
    baseline, candidate = (
        Side(path=str(arm.binary.path), source=arm.binary.source, build=launches[0].build, devices=launches[0].devices)
        for arm, launches in zip(session.plan.arms, (stock, ours), strict=True)
    )
    facts = session.run.header.facts | {"Devices": baseline.devices}
    for name, side in {"Baseline": baseline, "Candidate": candidate}.items():
        facts[name] += f" ({side.build})" if side.build else ""
    return GateResult(
        run=session.run.name,
        facts=facts,
        notes=[*_notes(session, stock[0]), *session.notes(), *scope.notes()],
        verdict=decision.verdict if decision else "fail",
        reasons=decision.reasons if decision else faults,
        mode="draft-mtp" if _drafts_with_mtp(stock[0]) else "plain",
        margin=rule.margin,
        launches=len(stock),
        more_launches=decision.more_launches if decision else None,
        bounds=decision.bounds if decision else None,
        baseline=baseline,
        candidate=candidate,
        overall=ratios.pop(OVERALL, None),
        workloads=ratios,
        differences=first_differences(stock[0], ours[0]),
        cells=scope.cells(stock) + scope.cells(ours, stock),
    )


def _notes(session: Session, stock: Launch) -> list[str]:
    notes = []
    if not session.plan.setup.has_mtp:
        notes.append("The model has no MTP head, so it was gated on plain decoding.")
    elif not _drafts_with_mtp(stock):
        notes.append("The baseline did not draft with the model's MTP head, so this compares plain decoding.")
    tag = session.project.config.gate.baseline_tag
    if stock.build.split("-")[0] != tag:
        notes.append(f"The baseline calls itself {stock.build or 'nothing'}, not {tag}.")
    if len({arm.binary.fingerprint for arm in session.plan.arms}) == 1:
        notes.append("The baseline and the candidate are the same binary, so this shows only the machine's noise.")
    return notes
