"""The arms of a benchmark."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.core.project import Project
from llama_suffix.llama.flags import DRAFT_SAMPLING, MTP, Flags
from llama_suffix.llama.synonyms import flags_of
from llama_suffix.measure.commands.definitions import BenchDefinition
from llama_suffix.measure.launches.runner import Arm
from llama_suffix.measure.launches.tested_servers import PRODUCTION, TestedServer, production_binary
from llama_suffix.measure.records.runs import all_runs
from llama_suffix.measure.reports.output import saved_result
from llama_suffix.measure.reports.results import TUNED_STOCK, TuneResult
from llama_suffix.setups.drafters import SUFFIX, as_stock, model_drafters, with_suffix
from llama_suffix.setups.resolution import Setup

MAX_ARMS = 32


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
        subject = run.header.subject
        if subject.model == setup.facts.fingerprint and subject.flags in setup.identities():
            with suppress(Failure):
                if isinstance(result := saved_result(run), TuneResult) and result.stock_flags:
                    return Flags.parse(result.stock_flags)
    return None
