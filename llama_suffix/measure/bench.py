"""The benchmark: named sets of flags side by side, on one binary that has passed the gate."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.core.project import Project
from llama_suffix.llama.client import Drafted
from llama_suffix.llama.flags import DRAFT_SAMPLING, MTP, Flags, is_speculative
from llama_suffix.llama.known_flags import flags_of
from llama_suffix.measure import tested_servers
from llama_suffix.measure.definitions import BenchDefinition, MeasureRequest
from llama_suffix.measure.intervals import Answer
from llama_suffix.measure.metrics import Cell, TimedWorkloads, decode_speed
from llama_suffix.measure.output import publish
from llama_suffix.measure.results import TUNED_STOCK, ArmSummary, BenchResult, TuneResult, saved_result
from llama_suffix.measure.runner import Arm, Runner, RunPlan, balanced_order, measuring
from llama_suffix.measure.runs import Launch, Run, all_runs
from llama_suffix.measure.standing import gate_standing
from llama_suffix.measure.tested_servers import PRODUCTION, TestedServer, production_binary
from llama_suffix.measure.workloads import load_workloads
from llama_suffix.setups import SUFFIX, Setup, as_stock, model_drafters, resolve_setup, with_suffix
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
    binary = tested_servers.candidate(project, request.candidate)
    setup = resolve_setup(project, request.choice)
    chosen = {arm.name: arm for arm in bench_arms(project, definition, arms, setup, binary)}
    if definition.reference not in (None, *definition.arms, *chosen):
        raise Failure(f"The reference {definition.reference!r} is not an arm.", "Correct `reference` in ci/bench.toml.")
    facts = {"Binary": binary.description, "Flags": _shared_flags(list(chosen.values())).public()}
    facts |= {"Production": chosen[PRODUCTION].binary.description} if setup.production else {}
    plan = RunPlan("bench", setup, binary, list(chosen.values()), workloads, ("cold", "warm"), facts)
    gate = gate_standing(project, binary.fingerprint, setup)
    gate.require("A benchmark", skip=skip_gate)
    named = definition.reference or ""
    preferred = [PRODUCTION] if setup.production else [named, named.replace("mtp", "draft")]
    reference = next(name for name in [*preferred, *chosen] if name in chosen)

    def extends(run: Run) -> bool:
        return run.last_round() < definition.launches

    with measuring(project, plan, yes=request.yes, fresh=request.fresh, extends=extends) as runner:
        done: dict[str, list[Launch]] = {name: [] for name in chosen}
        for round_number in range(1, definition.launches + 1):
            for name in balanced_order(list(done), round_number):
                done[name].append(runner.checked_launch(chosen[name], round_number, seed=round_number))
        result = _result(runner, done, reference, gate.reason, passed=gate.passed)
        publish(project, runner.run, result, "done" if gate.passed else "ungated")
    return result


def _answer(plan: RunPlan, done: dict[str, list[Launch]], over: str, of: str | None = None) -> Answer | None:
    """On new text, since a repeat flatters a drafter. The best of many arms is partly luck, so ours comes first."""
    timed = TimedWorkloads([launch for launches in done.values() for launch in launches])
    others = [arm for arm in plan.arms if arm.name != over and of in (None, arm.name)]
    if not others or over not in done or not timed.workloads:
        return None
    contrasts = {arm.name: timed.contrast(decode_speed, done[over], done[arm.name]) for arm in others}
    deployed = deployed_flags(plan.setup).identity()
    arm = max(
        others,
        key=lambda arm: (arm.flags.identity() == deployed, SUFFIX in arm.flags.drafters, contrasts[arm.name].ratio),
    )
    return Answer.from_contrast(arm.name, over, contrasts[arm.name], len(done[over]))


def _result(runner: Runner, done: dict[str, list[Launch]], reference: str, gate: str, *, passed: bool) -> BenchResult:
    plan = runner.plan
    every = [launch for launches in done.values() for launch in launches]
    notes = runner.notes()
    if not plan.setup.has_mtp and not model_drafters(plan.setup.flags):
        notes.append("The model has no MTP head, so no arm uses MTP.")
    cells: list[Cell] = []
    for phase in plan.phases:
        timed = TimedWorkloads(every, phase)
        notes += timed.notes()
        for name, launches in done.items():
            cells += timed.cells(launches, None if name == reference else done[reference])
    if not cells:
        raise Failure("The model ended every reply at once, so there is nothing to time.", "Check its chat template.")
    shared = _shared_flags(plan.arms)
    arms = {arm.name: _summary(arm, shared, done[arm.name], done[reference][0]) for arm in plan.arms}
    for name, arm in arms.items():
        notes += [f"In {name}, {kind} drafted nothing." for kind, totals in arm.drafters.items() if not totals.drafted]
    answer = _answer(plan, done, reference)
    return BenchResult(
        run=runner.run.name,
        facts=runner.facts() | {"Gate": gate},
        notes=notes,
        gate=gate,
        gate_overridden=not passed,
        other_devices=runner.saw_other_devices(),
        reference=reference,
        launches=len(done[reference]),
        arms=arms,
        answer=answer,
        over_tuned_stock=_answer(plan, done, TUNED_STOCK, answer.of) if answer else None,
        cells=cells,
    )


def _shared_flags(arms: Sequence[Arm]) -> Flags:
    groups = arms[0].flags.without(is_speculative).groups
    return Flags(tuple(group for group in groups if all(group in arm.flags.groups for arm in arms)))


def _summary(arm: Arm, shared: Flags, launches: Sequence[Launch], reference: Launch) -> ArmSummary:
    drafters = {
        name: Drafted(
            drafted=sum(launch.drafters[name].drafted for launch in launches),
            accepted=sum(launch.drafters[name].accepted for launch in launches),
        )
        for name in launches[0].drafters
    }
    replies = {(sample.phase, sample.reply_digest) for sample in reference.samples}
    return ArmSummary(
        flags=Flags(tuple(group for group in arm.flags.groups if group not in shared.groups)).public(),
        drafters=drafters,
        replies_unlike_reference=sum((each.phase, each.reply_digest) not in replies for each in launches[0].samples),
    )


def production_arm(setup: Setup, name: str = PRODUCTION) -> Arm | None:
    binary = production_binary(setup)
    return Arm(name, binary, setup.production_flags(), is_checked=False) if binary else None


def bench_arms(
    project: Project, definition: BenchDefinition, chosen: Sequence[str], setup: Setup, binary: TestedServer
) -> list[Arm]:
    """Production comes first, whichever arms are chosen."""
    production, tuned = production_arm(setup), _tuned_stock(project, setup)
    known = _defined_arms(definition, setup)
    if production and not any(flags.identity() == deployed_flags(setup).identity() for flags in known.values()):
        known["suffix-as-deployed" if SUFFIX in known else SUFFIX] = deployed_flags(setup)
    arms = {name: Arm(name, binary, flags) for name, flags in known.items()}
    if tuned is not None:
        if DRAFT_SAMPLING not in flags_of((production.binary if production else binary).path):
            tuned = tuned.without(DRAFT_SAMPLING.__eq__)  # it was tuned on a newer server
        flags = setup.runnable(as_stock(setup.flags).overridden_by(tuned))
        arms[TUNED_STOCK] = replace(production or Arm(TUNED_STOCK, binary, flags), name=TUNED_STOCK, flags=flags)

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
        alike = [
            name,
            stem,
            f"{stem}+mtp",
            f"{stem}+draft",
            *["draft" if "draft" in arms else "none"] * (name == "mtp"),
        ]
        found = next((each for each in alike if each in arms), None)
        if not name or name.startswith("-") or name in picked or not (is_new or found):
            raise Failure(
                f"The arm {name.split(' ')[0]!r} is unknown, or is given twice.",
                f'Write --arm "NAME=FLAGS", or name one of: {", ".join(arms)}.',
            )
        if is_new:
            wanted = setup.flags.overridden_by(Flags.parse(text, f"The arm {name}"))
            picked[name] = Arm(name, binary, setup.runnable(wanted))
        elif found:
            picked[found] = arms[found]
    if not 1 <= len(picked) <= MAX_ARMS:
        raise Failure(f"A benchmark takes 1 to {MAX_ARMS} arms, not {len(picked)}.", "Name them with --arm.")
    return list(picked.values())


def deployed_flags(setup: Setup) -> Flags:
    """What `alias` and `promote` would serve."""
    return setup.runnable(with_suffix(setup.flags))


def _defined_arms(definition: BenchDefinition, setup: Setup) -> dict[str, Flags]:
    """The set-up's own draft model takes the place of MTP."""
    own = [name for name in model_drafters(setup.flags) if name != MTP]
    arms: dict[str, Flags] = {}
    for name, text in definition.arms.items():
        wanted = setup.flags.overridden_by(Flags.parse(text, f"The arm {name}"))
        if MTP in wanted.drafters and own:
            wanted = wanted.with_drafters(
                [*(each for each in wanted.drafters if each != MTP), *model_drafters(setup.flags)]
            )
            name = name.replace("mtp", "draft") if name.replace("mtp", "draft") not in definition.arms else name
        elif MTP in wanted.drafters and not setup.has_mtp:
            if setup.runnable(wanted) in arms.values():
                console.note(f"Leaving out {name}: the model has no MTP head.")
                continue
            name = name.removesuffix("+mtp") if name.removesuffix("+mtp") not in definition.arms else name
        arms[name] = setup.runnable(wanted)
    return arms


def _tuned_stock(project: Project, setup: Setup) -> Flags | None:
    for run in all_runs(project, "tune"):
        with suppress(Failure):
            if run.is_of(setup) and (found := saved_result(run, TuneResult).stock_flags):
                return Flags.parse(found)
    return None
