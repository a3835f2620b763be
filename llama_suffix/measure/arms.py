"""The arms of a benchmark: production, the fork, the official release, and those that the user writes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from llama_suffix.core import command_line, console
from llama_suffix.core.errors import Failure
from llama_suffix.core.hints import with_same_setup
from llama_suffix.llama.flags import MTP, SUFFIX, Flags
from llama_suffix.measure import stock_flags
from llama_suffix.measure.definitions import BenchDefinition
from llama_suffix.measure.results import TUNED_STOCK
from llama_suffix.measure.runner import Arm, Runner
from llama_suffix.measure.runs import all_runs
from llama_suffix.measure.tested_servers import PRODUCTION, TestedServer, place_of

MAX_ARMS = 32
OFFICIAL, FORK = "official", "fork"


def fork_arm(runner: Runner, name: str = FORK) -> Arm:
    """What `promote` would serve."""
    return Arm(name, runner.binary, runner.setup.our_flags)


def is_fork(runner: Runner, arm: Arm) -> bool:
    return arm.binary == runner.binary and arm.flags.identity() == fork_arm(runner).flags.identity()


def chosen_arms(runner: Runner, definition: BenchDefinition, chosen: Sequence[str]) -> dict[str, Arm | None]:
    """Production comes first, whichever arms are chosen. The official release is None, as it has yet to be found."""
    production, defined = Arm.of_production(runner.setup), _defined_arms(runner, definition)
    if production and not any(is_fork(runner, arm) for arm in defined.values()):
        deployed = fork_arm(runner, "suffix-as-deployed" if SUFFIX in defined else SUFFIX)
        defined[deployed.name] = deployed
    tunings = (run for run in all_runs(runner.project, "tune") if run.is_of(runner.setup) and not run.search)
    if tuned := stock_flags.first_found(tunings):
        stock = production or fork_arm(runner)
        flags = stock_flags.applied(tuned, runner.setup, stock.binary.known_flags)
        defined[TUNED_STOCK] = replace(stock, name=TUNED_STOCK, flags=flags)
    arms: dict[str, Arm | None] = {OFFICIAL: None, FORK: fork_arm(runner), **defined}

    picked: dict[str, Arm | None] = {PRODUCTION: production} if production else {}
    for choice in [each for each in chosen or defined if not (production and each == PRODUCTION)]:
        name, is_new, text = (choice, "", "") if choice in arms else choice.partition("=")
        name = name.strip()
        if name == TUNED_STOCK and not is_new and name not in arms:
            raise Failure(
                "The best stock flags for this model and these flags are not known.",
                f"Run `{with_same_setup('tune', sweep='stock')}` first.",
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
            arm = _written_arm(runner, name, text, lambda place: Path(place).expanduser())
            picked[name] = replace(arm, flags=runner.setup.runnable(arm.flags))
        elif found:
            picked[found] = arms[found]
    if not 1 <= len(picked) <= MAX_ARMS:
        raise Failure(f"A benchmark takes 1 to {MAX_ARMS} arms, not {len(picked)}.", "Name them with --arm.")
    return picked


def _written_arm(runner: Runner, name: str, text: str | list[str], as_path: Callable[[str], Path]) -> Arm:
    """A word before the flags names the arm's own server."""
    try:
        words = command_line.split(text.replace("\xa0", " ")) if isinstance(text, str) else text
    except ValueError:
        raise Failure(f"The arm {name}: a quote is never closed.", "Close it.") from None
    server = runner.binary
    if words and not words[0].startswith("-"):
        place = place_of(runner.project, words[0], as_path(words[0]))
        server, words = TestedServer.at(place, "user", "a binary named by the user"), words[1:]
    own, setup = Flags.parse(words, f"The arm {name}"), runner.setup
    is_stock = server != runner.binary and "--spec-suffix-n-max" not in server.known_flags
    flags = setup.flags.as_stock().overridden_by(own) if is_stock else setup.flags_with(own)
    return Arm(name, server, flags, is_checked=server == runner.binary)


def _defined_arms(runner: Runner, definition: BenchDefinition) -> dict[str, Arm]:
    """The set-up's own draft model takes the place of MTP."""
    setup, arms = runner.setup, dict[str, Arm]()
    for name, text in definition.arms.items():
        arm, own = _written_arm(runner, name, text, runner.project.path), setup.flags.model_drafters
        wanted, renamed = arm.flags, name
        if MTP in wanted.drafters and set(own) - {MTP}:
            wanted = wanted.with_drafters([*(each for each in wanted.drafters if each != MTP), *own])
            renamed = name.replace("mtp", "draft")
        elif MTP in wanted.drafters and not setup.has_mtp:
            if (arm.binary, setup.runnable(wanted)) in [(each.binary, each.flags) for each in arms.values()]:
                console.note(f"Leaving out {name}: the model has no MTP head.")
                continue
            renamed = name.removesuffix("+mtp")
        renamed = name if renamed in definition.arms else renamed
        arms[renamed] = replace(arm, name=renamed, flags=setup.runnable(wanted))
    return arms
