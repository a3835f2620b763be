"""The benchmark: named sets of flags side by side, on one binary that has passed the gate."""

from collections.abc import Sequence

from llama_suffix import console
from llama_suffix.errors import Failure
from llama_suffix.measure import binaries
from llama_suffix.measure.asking import Asker
from llama_suffix.measure.definitions import BenchDefinition, Request
from llama_suffix.measure.figures import Cell, Scope
from llama_suffix.measure.flags import MTP, Flags, is_speculative
from llama_suffix.measure.publish import publish
from llama_suffix.measure.records import UNGATED, Drafted, Launch, Subject, finished_gates, state_of
from llama_suffix.measure.results import ArmSummary, BenchResult
from llama_suffix.measure.rule import balanced_order
from llama_suffix.measure.session import Arm, Plan, Session, measuring
from llama_suffix.measure.setups import Setup, resolve_setup
from llama_suffix.measure.workloads import load_workloads
from llama_suffix.project import Project
from llama_suffix.swap.guard import restore_after_kill

MAX_ARMS = 32


def bench(
    project: Project, request: Request, arms: Sequence[str] = (), *, turns: str | None = None, skip_gate: bool = False
) -> BenchResult:
    """Each of `arms` is `NAME=FLAGS`, or the name of an arm in the definition."""
    restore_after_kill(project)
    definition = request.defined(project, BenchDefinition, "bench", turns=turns)
    workloads = load_workloads(
        project, definition.workloads, request.conversations, definition.turns, definition.max_tokens
    )
    setup = resolve_setup(project, request.choice)
    flag_sets = arm_flags(definition, arms, setup)
    if definition.reference not in (None, *definition.arms, *flag_sets):
        raise Failure(f"The reference {definition.reference!r} is not an arm.", "Correct it in the definition.")
    binary = binaries.candidate(project, request.candidate)
    facts = {"Binary": binary.description, "Flags": setup.flags.without(is_speculative).public()}
    chosen = [Arm(name, binary, flags) for name, flags in flag_sets.items()]
    plan = Plan("bench", setup, binary, chosen, workloads, ("cold", "warm"), facts)
    passed, gate = gate_standing(project, plan.subject)
    if not passed and not skip_gate:
        raise Failure(
            f"A benchmark needs a passing gate for this binary, model and flags: {gate}.",
            "Run `invoke gate` with the same options, or add --skip-gate, which is stamped on the report.",
        )
    reference = definition.reference if definition.reference in flag_sets else chosen[0].name
    with measuring(project, plan, yes=request.yes, fresh=request.fresh) as session:
        done: dict[str, list[Launch]] = {arm.name: [] for arm in chosen}
        for round_number in range(1, definition.launches + 1):
            for name in balanced_order(list(done), round_number):
                done[name].append(checked_launch(session, Arm(name, binary, flag_sets[name]), round_number))
        result = _result(session, done, reference, gate, passed=passed)
        publish(project, session.run, result, "done" if passed else UNGATED)
    return result


def arm_flags(definition: BenchDefinition, chosen: Sequence[str], setup: Setup) -> dict[str, Flags]:
    written: dict[str, str | list[str]] = {}
    for choice in chosen or definition.arms:
        name, is_new, flags = (choice, "", "") if choice in definition.arms else choice.partition("=")
        name = name.strip()
        if not name or name.startswith("-") or name in written or not (is_new or name in definition.arms):
            raise Failure(
                f"The arm {name.split(' ')[0]!r} is unknown, or is given twice.",
                f'Write --arm "NAME=FLAGS", or name one of: {", ".join(definition.arms)}.',
            )
        written[name] = flags if is_new else definition.arms[name]
    if not 1 <= len(written) <= MAX_ARMS:
        raise Failure(f"A benchmark takes 1 to {MAX_ARMS} arms, not {len(written)}.", "Name them with --arm.")
    arms: dict[str, Flags] = {}
    for name, text in written.items():
        wanted = setup.flags.overridden_by(Flags.parse(text, f"The arm {name}"))
        runnable = setup.runnable(wanted)
        if MTP in wanted.drafters and not setup.has_mtp:
            if runnable in arms.values() or (name == "mtp" and len(written) > 1):
                console.note(f"Leaving out {name}: the model has no MTP head.")
                continue
            name = name.removesuffix("+mtp") if name.removesuffix("+mtp") not in written else name
        arms[name] = runnable
    return arms


def gate_standing(project: Project, subject: Subject) -> tuple[bool, str]:
    """Whether the latest gate on exactly this subject passed, and that in words."""
    of_binary = finished_gates(project, subject.binary)
    of_model = [run for run in of_binary if run.header.subject.model == subject.model]
    if run := next((run for run in of_model if run.header.subject == subject), None):
        why = f" ({run.header.stale})" if run.header.stale else ""
        return state_of(run) == "pass", f"{state_of(run)} in run {run.name}{why}"
    if of_model:
        return False, f"the run {of_model[0].name} gated other flags or another environment"
    return False, "this binary was gated on another model" if of_binary else "this binary was never gated"


def checked_launch(session: Session, arm: Arm, round_number: int, *, may_fail: bool = False) -> Launch:
    """A launch whose log shows exactly the drafters that its flags ask for."""

    def check(asker: Asker, launch: Launch) -> None:
        if set(launch.drafters) != set(arm.flags.drafters):
            ran, asked = (", ".join(names) or "no drafter" for names in (launch.drafters, arm.flags.drafters))
            raise asker.server.failure(f"ran {ran} when it was asked for {asked} (does a config.ini add to it?)")

    return session.launch(arm, round_number, epilogue=check, may_fail=may_fail)


def _result(session: Session, done: dict[str, list[Launch]], reference: str, gate: str, *, passed: bool) -> BenchResult:
    plan = session.plan
    every = [launch for launches in done.values() for launch in launches]
    notes = session.notes()
    if not plan.setup.has_mtp:
        notes.append("The model has no MTP head, so no arm uses MTP.")
    cells: list[Cell] = []
    for phase in plan.phases:
        scope = Scope(every, phase)
        notes += scope.notes()
        for name, launches in done.items():
            cells += scope.cells(launches, None if name == reference else done[reference])
    if not cells:
        raise Failure("The model ended every reply at once, so there is nothing to time.", "Check its chat template.")
    arms = {arm.name: _summary(arm, plan.setup, done[arm.name], done[reference][0]) for arm in plan.arms}
    for name, arm in arms.items():
        notes += [f"In {name}, {kind} drafted nothing." for kind, totals in arm.drafters.items() if not totals.drafted]
    return BenchResult(
        run=session.run.name,
        facts=session.run.header.facts | {"Devices": every[0].devices, "Gate": gate},
        notes=notes,
        gate=gate,
        gate_overridden=not passed,
        reference=reference,
        launches=len(done[reference]),
        arms=arms,
        cells=cells,
    )


def _summary(arm: Arm, setup: Setup, launches: Sequence[Launch], reference: Launch) -> ArmSummary:
    shared = setup.flags.without(is_speculative).groups
    drafters = {
        name: Drafted(
            drafted=sum(launch.drafters[name].drafted for launch in launches),
            accepted=sum(launch.drafters[name].accepted for launch in launches),
        )
        for name in launches[0].drafters
    }
    replies = {(sample.phase, sample.reply_digest) for sample in reference.samples}
    return ArmSummary(
        flags=Flags(tuple(group for group in arm.flags.groups if group not in shared)).public(),
        drafters=drafters,
        replies_unlike_reference=sum((each.phase, each.reply_digest) not in replies for each in launches[0].samples),
    )
