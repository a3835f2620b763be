"""The benchmark: named sets of flags side by side."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce

from llama_suffix.core import console
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.project import Project
from llama_suffix.llama.client import Drafted
from llama_suffix.llama.flags import DRAFT_SAMPLING, MTP, SUFFIX, Flags, is_speculative
from llama_suffix.measure.definitions import BenchDefinition, MeasureRequest
from llama_suffix.measure.intervals import Answer
from llama_suffix.measure.metrics import Cell, TimedWorkloads
from llama_suffix.measure.results import TUNED_STOCK, ArmSummary, BenchResult, TuneResult, saved_result
from llama_suffix.measure.runner import Arm, Runner
from llama_suffix.measure.runs import Launch, all_runs
from llama_suffix.measure.standing import Standing, gate_standing
from llama_suffix.measure.tested_servers import PRODUCTION
from llama_suffix.setups import Setup

MAX_ARMS = 32


def bench(
    project: Project, request: MeasureRequest, arms: Sequence[str] = (), *, skip_gate: bool = False
) -> BenchResult:
    """Each of `arms` is `NAME=FLAGS`, or the name of an arm in the definition."""
    definition = request.defined(project, BenchDefinition, "bench")
    runner = Runner(project, "bench", request, definition)
    chosen = _chosen_arms(runner, definition, arms)
    if definition.reference not in (None, *definition.arms, *chosen):
        raise Failure(f"The reference {definition.reference!r} is not an arm.", "Correct `reference` in ci/bench.toml.")
    facts = {"Binary": runner.binary.description, "Flags": _shared_flags(list(chosen.values())).public()}
    facts |= {"Production": chosen[PRODUCTION].binary.description} if runner.setup.production else {}
    gate = gate_standing(project, runner.binary.fingerprint, runner.setup)
    gate.require_no_failure("A benchmark", skip=skip_gate)
    named = definition.reference or ""
    preferred = [PRODUCTION] if runner.setup.production else [named, named.replace("mtp", "draft")]
    reference = next(name for name in [*preferred, *chosen] if name in chosen)
    with runner.measuring(list(chosen.values()), facts, lambda run: run.last_round() < definition.launches):
        result = _result(runner, runner.rounds(runner.arms, definition.launches), reference, gate)
        runner.publish(result, "ungated" if gate.blocks else "done")
    return result


def _result(runner: Runner, done: dict[str, list[Launch]], reference: str, gate: Standing) -> BenchResult:
    setup, notes, cells = runner.setup, runner.notes(), list[Cell]()
    every = [launch for launches in done.values() for launch in launches]
    cold = TimedWorkloads(every).required()
    if not setup.has_mtp and not setup.flags.model_drafters:
        notes.append("The model has no MTP head, so no arm uses MTP.")
    for timed in (cold, TimedWorkloads(every, "warm")):
        notes += timed.notes()
        for name, launches in done.items():
            cells += timed.cells(launches, None if name == reference else done[reference])
    shared = _shared_flags(runner.arms)
    arms = {arm.name: _summary(arm, shared, done[arm.name], done[reference][0]) for arm in runner.arms}
    for name, arm in arms.items():
        notes += [f"In {name}, {kind} drafted nothing." for kind, totals in arm.drafters.items() if not totals.drafted]

    def answer(of: str, over: str) -> Answer:
        """On new text, since a repeat flatters a drafter."""
        return Answer.from_contrast(of, over, cold.contrast(done[over], done[of]), len(done[over]))

    def rank(arm: Arm) -> tuple[bool, bool, float]:
        """The best of many arms is partly luck, so ours comes first."""
        is_deployed = arm.flags.identity() == setup.runnable(setup.flags.with_suffix()).identity()
        return is_deployed, SUFFIX in arm.flags.drafters, answer(arm.name, reference).speedup.ratio

    best = max((arm for arm in runner.arms if arm.name != reference), key=rank, default=None)
    return BenchResult(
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
        over_tuned_stock=answer(best.name, TUNED_STOCK) if best and TUNED_STOCK in done.keys() - {best.name} else None,
        cells=cells,
    )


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
    )


def _chosen_arms(runner: Runner, definition: BenchDefinition, chosen: Sequence[str]) -> dict[str, Arm]:
    """Production comes first, whichever arms are chosen."""
    setup, production = runner.setup, Arm.of_production(runner.setup)
    known, deployed = _defined_arms(definition, setup), setup.runnable(setup.flags.with_suffix())
    if production and not any(flags.identity() == deployed.identity() for flags in known.values()):
        known["suffix-as-deployed" if SUFFIX in known else SUFFIX] = deployed
    arms = {name: Arm(name, runner.binary, flags) for name, flags in known.items()}
    if tuned := _tuned_stock(runner.project, setup):
        stock = production or Arm(TUNED_STOCK, runner.binary, tuned)
        if DRAFT_SAMPLING not in stock.binary.known_flags:
            tuned = tuned.without(DRAFT_SAMPLING.__eq__)  # it was tuned on a newer server
        flags = setup.runnable(setup.flags.as_stock().overridden_by(tuned))
        arms[TUNED_STOCK] = replace(stock, name=TUNED_STOCK, flags=flags)

    picked = {PRODUCTION: production} if production else {}
    for choice in [each for each in chosen or arms if not (production and each == PRODUCTION)]:
        name, is_new, text = (choice, "", "") if choice in arms else choice.partition("=")
        name = name.strip()
        if name == TUNED_STOCK and not is_new and name not in arms:
            raise Failure(
                "The best stock flags for this model and these flags are not known.",
                f"Run `{PROGRAM} tune --sweep stock` with the same options first.",
            )
        # One arm is written with MTP, with a draft model or with neither, as the set-up has it.
        stem = name.removesuffix("+mtp")
        alike = [name, stem, f"{stem}+mtp", f"{stem}+draft", *["draft", "none"] * (name == "mtp")]
        found = next((each for each in alike if each in arms), None)
        if not name or name.startswith("-") or name in picked or not (is_new or found):
            raise Failure(
                f"The arm {name.split(' ')[0]!r} is unknown, or is given twice.",
                f'Write --arm "NAME=FLAGS", or name one of: {", ".join(arms)}.',
            )
        if is_new:
            wanted = setup.flags.overridden_by(Flags.parse(text, f"The arm {name}"))
            picked[name] = Arm(name, runner.binary, setup.runnable(wanted))
        elif found:
            picked[found] = arms[found]
    if not 1 <= len(picked) <= MAX_ARMS:
        raise Failure(f"A benchmark takes 1 to {MAX_ARMS} arms, not {len(picked)}.", "Name them with --arm.")
    return picked


def _defined_arms(definition: BenchDefinition, setup: Setup) -> dict[str, Flags]:
    """The set-up's own draft model takes the place of MTP."""
    own, arms = setup.flags.model_drafters, dict[str, Flags]()
    for name, text in definition.arms.items():
        wanted, renamed = setup.flags.overridden_by(Flags.parse(text, f"The arm {name}")), name
        if MTP in wanted.drafters and set(own) - {MTP}:
            wanted = wanted.with_drafters([*(each for each in wanted.drafters if each != MTP), *own])
            renamed = name.replace("mtp", "draft")
        elif MTP in wanted.drafters and not setup.has_mtp:
            if setup.runnable(wanted) in arms.values():
                console.note(f"Leaving out {name}: the model has no MTP head.")
                continue
            renamed = name.removesuffix("+mtp")
        arms[name if renamed in definition.arms else renamed] = setup.runnable(wanted)
    return arms


def _tuned_stock(project: Project, setup: Setup) -> Flags | None:
    for run in all_runs(project, "tune"):
        with suppress(Failure):
            if run.is_of(setup) and (found := saved_result(run, TuneResult).stock_flags):
                return Flags.parse(found)
    return None
