"""The benchmark: named sets of flags side by side, on one binary that has passed the gate."""

from collections.abc import Sequence

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.core.project import Project
from llama_suffix.llama.client import Drafted
from llama_suffix.llama.flags import MTP, Flags, is_speculative
from llama_suffix.measure.commands.definitions import BenchDefinition, MeasureRequest
from llama_suffix.measure.launches import tested_servers
from llama_suffix.measure.launches.order import balanced_order
from llama_suffix.measure.launches.runner import Arm, Runner, RunPlan, measuring
from llama_suffix.measure.launches.workloads import load_workloads
from llama_suffix.measure.records.gates import gate_standing
from llama_suffix.measure.records.runs import UNGATED, Launch
from llama_suffix.measure.reports.output import publish
from llama_suffix.measure.reports.results import ArmSummary, BenchResult
from llama_suffix.measure.statistics.metrics import Cell, TimedWorkloads
from llama_suffix.setups.resolution import Setup, resolve_setup
from llama_suffix.swap.reservation import restore_after_kill

MAX_ARMS = 32


def bench(
    project: Project, request: MeasureRequest, arms: Sequence[str] = (), *, skip_gate: bool = False
) -> BenchResult:
    """Each of `arms` is `NAME=FLAGS`, or the name of an arm in the definition."""
    restore_after_kill(project)
    definition = request.defined(project, BenchDefinition, "bench")
    workloads = load_workloads(
        project, definition.workloads, request.conversations, definition.turns, definition.max_tokens
    )
    setup = resolve_setup(project, request.choice)
    flag_sets = arm_flags(definition, arms, setup)
    if definition.reference not in (None, *definition.arms, *flag_sets):
        raise Failure(f"The reference {definition.reference!r} is not an arm.", "Correct `reference` in ci/bench.toml.")
    binary = tested_servers.candidate(project, request.candidate)
    facts = {"Binary": binary.description, "Flags": setup.flags.without(is_speculative).public()}
    chosen = [Arm(name, binary, flags) for name, flags in flag_sets.items()]
    plan = RunPlan("bench", setup, binary, chosen, workloads, ("cold", "warm"), facts)
    passed, gate = gate_standing(project, plan.subject, plan.header().facts)
    if not passed and not skip_gate:
        raise Failure(
            f"A benchmark needs a gate that passed with this binary, model and flags. Gate: {gate}.",
            f"Run `{PROGRAM} gate` with the same options, or add --skip-gate. The report then says so.",
        )
    reference = definition.reference if definition.reference in flag_sets else chosen[0].name
    with measuring(project, plan, yes=request.yes, fresh=request.fresh) as runner:
        done: dict[str, list[Launch]] = {arm.name: [] for arm in chosen}
        for round_number in range(1, definition.launches + 1):
            for name in balanced_order(list(done), round_number):
                done[name].append(runner.checked_launch(Arm(name, binary, flag_sets[name]), round_number))
        result = _result(runner, done, reference, gate, passed=passed)
        publish(project, runner.run, result, "done" if passed else UNGATED)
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


def _result(runner: Runner, done: dict[str, list[Launch]], reference: str, gate: str, *, passed: bool) -> BenchResult:
    plan = runner.plan
    every = [launch for launches in done.values() for launch in launches]
    notes = runner.notes()
    if not plan.setup.has_mtp:
        notes.append("The model has no MTP head, so no arm uses MTP.")
    cells: list[Cell] = []
    for phase in plan.phases:
        timed = TimedWorkloads(every, phase)
        notes += timed.notes()
        for name, launches in done.items():
            cells += timed.cells(launches, None if name == reference else done[reference])
    if not cells:
        raise Failure("The model ended every reply at once, so there is nothing to time.", "Check its chat template.")
    arms = {arm.name: _summary(arm, plan.setup, done[arm.name], done[reference][0]) for arm in plan.arms}
    for name, arm in arms.items():
        notes += [f"In {name}, {kind} drafted nothing." for kind, totals in arm.drafters.items() if not totals.drafted]
    return BenchResult(
        run=runner.run.name,
        facts=runner.run.header.facts | {"Devices": every[0].devices, "Gate": gate},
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
