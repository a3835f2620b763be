"""The benchmark: servers with their flags, side by side."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.llama.client import Client, Drafted
from llama_suffix.llama.flags import SUFFIX, Flags, dropped_limits, is_speculative
from llama_suffix.measure.arms import FORK, OFFICIAL, chosen_arms, is_fork
from llama_suffix.measure.definitions import BenchDefinition, GateDefinition, MeasureRequest
from llama_suffix.measure.duration import caveat, in_words, launch_seconds
from llama_suffix.measure.intervals import Answer
from llama_suffix.measure.metrics import Cell, TimedWorkloads
from llama_suffix.measure.official import BestFlags, Official
from llama_suffix.measure.reply_check import exchange_replies
from llama_suffix.measure.results import TUNED_STOCK, ArmSummary, BenchResult, Role
from llama_suffix.measure.runner import Arm, Runner
from llama_suffix.measure.runs import Launch
from llama_suffix.measure.standing import Standing, gate_standing
from llama_suffix.measure.stock_flags import drafter_settings
from llama_suffix.measure.tested_servers import PRODUCTION
from llama_suffix.measure.verdict import verdict_on
from llama_suffix.measure.workloads import load_workloads, unseen_in
from llama_suffix.setups import resolve_setup

# New text and copied text, so that replies are checked with short drafts and with long ones.
_CHECKED_ON, _CHECKED_TOKENS = ("code", "refactor"), 128
_NO_ENTRY = "Production is not compared, since no llama-swap entry is named. Set measure.from_swap to its id."


def bench(
    project: Project, request: MeasureRequest, arms: Sequence[str] = (), *, skip_gate: bool = False
) -> BenchResult:
    """Each of `arms` is `NAME=FLAGS`, `NAME=SERVER FLAGS`, or the name of a known arm."""
    request = request.on_own_traffic(project)
    definition = request.defined(project, BenchDefinition, "bench")
    runner = Runner(project, "bench", request, definition)
    if runner.setup.production and definition.beside_production and not arms:
        arms, runner.phases = definition.beside_production, ["cold"]  # production waits, and the verdict is on that
    elif project.config.swap.configured and not runner.setup.production:
        console.warn(_NO_ENTRY)
    chosen = chosen_arms(runner, definition, arms)
    if definition.reference not in (None, *definition.arms, *chosen):
        raise Failure(f"The reference {definition.reference!r} is not an arm.", "Correct `reference` in ci/bench.toml.")
    corpora = {name for arm in filter(None, chosen.values()) for name in arm.flags.values("--spec-suffix-corpus")}
    for corpus in filter(Path.is_file, (runner.setup.folder / name for name in sorted(corpora))):
        runner.workloads = unseen_in(corpus, runner.workloads)
    gate = gate_standing(project, runner.binary.fingerprint, runner.setup)
    gate.require_no_failure("A benchmark", skip=skip_gate)
    checked = load_workloads(project, _CHECKED_ON, max_tokens=_CHECKED_TOKENS) if runner.setup.production else []
    official = Official(None, None) if all(chosen.values()) else Official.find(runner)
    if not official.server and not any(chosen.values()):
        raise Failure(official.remark, 'Give the arm a server, as in --arm "official=PATH".')
    best = BestFlags(project, runner.setup, definition, runner.workloads)
    searching = best.seconds(official.server) if official.server else 0

    def check_replies(client: Client, launch: Launch) -> None:
        first_round = [each for each in runner.run.attempts() if each.round == 1 and not each.void]
        exchange_replies(client, launch, checked, PRODUCTION, first_round)

    with runner.on_cards(runner.seconds_for(len(chosen) * definition.launches) + searching):
        if official.server:
            chosen[OFFICIAL] = Arm(OFFICIAL, official.server, best.find(runner, official.server), is_checked=False)
        ready = list(filter(None, chosen.values()))
        facts = {"Binary": runner.binary.description, "Flags": _shared_flags(ready).public()}
        facts |= {arm.name.capitalize(): arm.binary.description for arm in ready if arm.binary is not runner.binary}
        count, release = definition.launches, official.server and official.server.release
        runner.begin(ready, facts, lambda run: run.last_round() < count, count * len(ready), release=release)
        done = runner.rounds(ready, count, epilogue=check_replies if checked else None)
        result = _result(runner, done, definition.reference or "", gate, official)
        runner.publish(result, "ungated" if gate.blocks else "done")
    return result


def line_duration(project: Project, request: MeasureRequest, *, with_gate: bool, arms: int) -> str:
    """What can be said of a gate and a benchmark before there is a build."""
    request = request.on_own_traffic(project)
    setup, definition = resolve_setup(project, request), request.defined(project, BenchDefinition, "bench")
    workloads = definition.load_workloads(project, request.conversations)
    parts, beside = {}, definition.beside_production if setup.production and not arms else []
    if with_gate:
        rule = MeasureRequest().defined(project, GateDefinition, "gate", launches=project.config.gate.launches)
        parts["the gate"] = 2 * rule.in_a_line(project) * launch_seconds(project, setup, rule.load_workloads(project))
    if OFFICIAL in beside:
        parts["a new release's best flags"] = BestFlags(project, setup, definition, workloads).seconds()
    each = launch_seconds(project, setup, workloads, passes=1 if beside else 2)
    servers = (arms or len(beside or definition.arms)) + bool(setup.production)
    parts["the benchmark"] = definition.launches * servers * each
    listed = ", ".join(f"{in_words(seconds)} for {name}" for name, seconds in parts.items())
    total = in_words(sum(parts.values()))
    return f"Apart from compiling, this takes {total}: {listed}.{caveat(project, setup)}"


def _result(
    runner: Runner, done: dict[str, list[Launch]], named: str, gate: Standing, official: Official
) -> BenchResult:
    setup, notes, cells = runner.setup, runner.notes(), list[Cell]()
    preferred = [PRODUCTION] if setup.production else [named, named.replace("mtp", "draft")]
    reference = next(name for name in [*preferred, *done] if name in done)
    every = [launch for launches in done.values() for launch in launches]
    cold = TimedWorkloads(every).required()
    if not setup.model_drafters:
        notes.append("The model has no MTP head, so no arm uses MTP.")
    for timed in (TimedWorkloads(every, phase) for phase in runner.phases):
        notes += timed.notes()
        for name, launches in done.items():
            cells += timed.cells(launches, None if name == reference else done[reference])

    def answer(of: str, over: str) -> Answer:
        """On new text, since a repeat flatters a drafter."""
        return Answer.from_contrast(of, over, cold.contrast(done[over], done[of]), len(done[over]))

    def role(arm: Arm) -> Role | None:
        if arm.name == OFFICIAL and official.server:
            return "official"
        return "production" if setup.production and arm.name == PRODUCTION else "fork" if is_fork(runner, arm) else None

    shared, arms = _shared_flags(runner.arms), dict[str, ArmSummary]()
    faults = {name: found for launch in done[reference] for name, found in launch.faults.items()}
    for arm in runner.arms:
        arms[arm.name] = summary = _summary(arm, shared, done[arm.name], done[reference][0])
        summary.role, summary.sound = role(arm), not faults[arm.name] if arm.name in faults else None
        summary.over_production = answer(arm.name, PRODUCTION) if setup.production and arm.name != PRODUCTION else None
        idle = [kind for kind, totals in summary.drafters.items() if not totals.drafted]
        notes += [f"In {arm.name}, {kind} drafted nothing." for kind in idle]
        notes += [f"{arm.name} writes {fault}." for fault in faults.get(arm.name, [])]

    notes += list(dict.fromkeys(note for arm in runner.arms for note in dropped_limits(setup.flags, arm.flags)))

    def rank(arm: Arm) -> tuple[bool, bool, float]:
        """The best of many arms is partly luck, so ours comes first."""
        return is_fork(runner, arm), SUFFIX in arm.flags.drafters, answer(arm.name, reference).speedup.ratio

    best = max((arm for arm in runner.arms if arm.name != reference), key=rank, default=None)
    rival = next((name for name in (TUNED_STOCK, OFFICIAL) if best and name in done.keys() - {best.name}), None)
    result = BenchResult(
        run=runner.run.name,
        facts=runner.facts() | {"Gate": gate.reason},
        notes=notes,
        gate=gate.reason,
        gate_overridden=gate.blocks,
        other_devices=runner.saw_other_devices(),
        reference=reference,
        launches=len(done[reference]),
        arms=arms,
        answer=answer(best.name, reference) if best else None,
        over_tuned_stock=answer(best.name, rival) if best and rival else None,
        cells=cells,
    )
    if setup.production and any(arms[name].role for name in (OFFICIAL, FORK) if name in arms):
        result.verdict = verdict_on(result, runner, done, official)
    elif official.remark:
        result.notes.append(official.remark)
    return result


def _shared_flags(arms: Sequence[Arm]) -> Flags:
    flags = arms[0].flags.without(is_speculative)
    return replace(flags, groups=tuple(each for each in flags.groups if all(each in arm.flags.groups for arm in arms)))


def _summary(arm: Arm, shared: Flags, launches: Sequence[Launch], reference: Launch) -> ArmSummary:
    drafters = {name: reduce(Drafted.plus, (each.drafters[name] for each in launches)) for name in launches[0].drafters}
    replies = {(sample.phase, sample.reply_digest) for sample in reference.samples}
    return ArmSummary(
        flags=replace(arm.flags, groups=tuple(each for each in arm.flags.groups if each not in shared.groups)).public(),
        drafters=drafters,
        replies_unlike_reference=sum((each.phase, each.reply_digest) not in replies for each in launches[0].samples),
        binary=arm.binary.fingerprint,
        identity=arm.flags.fingerprint(),
        server=str(arm.binary.path),
        release=arm.binary.release,
        drafter_flags=drafter_settings(arm.flags).words,
    )
