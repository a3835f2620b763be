"""About how long measuring will take."""

from collections.abc import Sequence
from contextlib import suppress

from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.measure.runs import all_runs
from llama_suffix.measure.workloads import Workload
from llama_suffix.setups import Setup

# Seconds to start, to write a token and to read one, for a large model on a card.
_GUESSED_PACE = (60, 1 / 40, 1 / 800)
_CHARACTERS_A_TOKEN = 4


def launch_seconds(project: Project, setup: Setup, workloads: Sequence[Workload], passes: int = 1) -> float:
    start, write, read = _pace(project, setup) or _GUESSED_PACE
    written = sum(len(each.turns) * each.max_tokens for each in workloads)
    messages = {message for each in workloads for turn in each.turns for message in turn.messages}  # the rest is cached
    prompts = sum(len(each.text) for each in messages) / _CHARACTERS_A_TOKEN + sum(each.fill_to for each in workloads)
    return start + passes * (written * write + prompts * read)


def _pace(project: Project, setup: Setup) -> tuple[float, float, float] | None:
    """As in the newest run of this model."""
    for run in (run for run in all_runs(project) if run.subject.model == setup.facts.fingerprint):
        with suppress(Failure, ZeroDivisionError):
            launches = [each for each in run.attempts() if each.seconds and not each.error]
            samples = [sample for each in launches for sample in each.samples]
            untimed = sum(each.seconds for each in launches) - sum(each.wall_ms for each in samples) / 1000
            write = sum(each.decode_ms for each in samples) / sum(each.decode_n for each in samples)
            read = sum(each.prompt_ms for each in samples) / sum(each.prompt_n for each in samples)
            return max(untimed, 0) / len(launches), write / 1000, read / 1000
    return None


def caveat(project: Project, setup: Setup) -> str:
    return "" if _pace(project, setup) else " That is a guess for a large model, since this one was never timed."


def in_words(seconds: float) -> str:
    if (minutes := round(seconds / 60)) < 2:
        return "about a minute"
    return f"about {minutes} minutes" if minutes < 100 else f"about {minutes / 60:.1f} hours"
