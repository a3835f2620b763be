"""The one place where what an earlier release stored is brought up to date, on loading. The file stays as it is.

To change a format, raise its model's `version: Literal[2] = 2`, give the model a `format_name: ClassVar[str]`, and
add a function to STEPS. A step is pure, and leaves `version` to `migrated`. A file with no version has version 1.
"""

import re
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from llama_suffix.core import fingerprints
from llama_suffix.core.errors import Failure

Document = dict[str, Any]

_UNORDERED = "unordered:"


def _run_with_its_pin(run: Document) -> Document:
    """A rebase used to mark earlier gates as stale. The others name their pin only if they measured a stage."""
    staged = re.match(r"(\S+) (with the patch series|unpatched)", run["facts"].get("Candidate", ""))
    outcome = "ungated" if run.get("outcome") == "done without a passing gate" else run.get("outcome")
    return run | {"pin": "earlier" if run.get("stale") else staged and staged[1], "outcome": outcome}


def _result_with_facts_as_fields(result: Document) -> Document:
    """They were sentences among the notes. The first release also stored no answers."""
    notes = " ".join(result["notes"])
    facts = {"same_binary": "are the same binary" in notes, "other_devices": "ran on different devices" in notes}
    answer = _first_answer(result) if result["kind"] == "bench" else None
    return {"answer": answer, "over_tuned_stock": None, "stock_flags": None} | result | facts


def _first_answer(bench: Document) -> Document | None:
    cells = [c for c in bench["cells"] if (c["phase"], c["workload"]) == ("cold", "overall") and c["speedup"]]
    if not (best := max(cells, key=lambda cell: cell["speedup"]["ratio"], default=None)):
        return None
    low, high = best["speedup"]["low"], best["speedup"]["high"]
    verdict = "faster" if low > 1 else "slower" if high < 1 else "same" if low > 0.97 and high < 1.03 else "unknown"
    return {"of": best["arm"], "over": bench["reference"], "verdict": verdict, "speedup": best["speedup"]}


def _profile_with_an_optional_loader(profile: Document) -> Document:
    """The first release's profiles require a library that oneAPI 2026.2 does not have."""
    for system in ("windows", "linux"):
        match profile.get(system):
            case {"loaded_by_name": list(names), **rules} if isinstance(optional := rules.get("if_present", []), list):
                loaders = [name for name in names if name in ("ur_loader.dll", "libur_loader.so.?")]
                rules |= {"loaded_by_name": [n for n in names if n not in loaders], "if_present": optional + loaders}
                profile = profile | {system: rules}
    return profile


def _journal_with_command(journal: Document) -> Document:
    files = {name: text for name, text in journal["files"].items() if not re.search(r"rebase.state\.json$", name)}
    return {"number": 0, "command": "change", "created": [], "files": files}


def _item_with_marked_fingerprints(item: Document) -> Document:
    return item | {"taken": [_UNORDERED + line for line in item.get("taken", [])]}


def unordered_fingerprint(subject: str, body: str, diff: bytes) -> str:
    """What version 1 of a carried item recorded of a commit. The commit is gone, so it cannot be converted."""
    lines = re.findall(rb"^(?:[-+].*|new (?:file )?mode .*|index .*(?=\nGIT binary patch))", diff, re.M)
    return _UNORDERED + fingerprints.of_values(subject, body, sorted(lines))[:16]


def _stopped_command_with_steps(state: Document) -> Document:
    old, command = state["progress"], state.get("command", "rebase")
    marks = {"loose": "loose", "contested": "rivals", "wanted": "kept"}
    steps = [
        {"action": "replace" if commit in old.get("amends", []) else "pick", "commit": commit}
        | {mark: commit in old.get(listed_in, []) for mark, listed_in in marks.items()}
        for commit in old["pending"]
    ]
    dropped = old.get("retired", []) + [(None, subject) for subject in old["dropped"]]
    progress = old | {"steps": steps, "dropped": dropped, "in_tree": not steps}
    if command == "rebase":
        progress["moved"] = {key: state.get(key) for key in ("source", "commit", "archive_sha256", "described")}
    records = {name: _item_with_marked_fingerprints(r) | {"version": 2} for name, r in state.get("records", {}).items()}
    read = {"carried/ or patches/": state["series_hash"]}
    return state | {"command": command, "read": read, "was_continued": True, "progress": progress, "records": records}


# By the format's name and the version that the step reads.
STEPS: dict[tuple[str, int], Callable[[Document], Document]] = {
    ("profile", 1): _profile_with_an_optional_loader,
    ("run", 1): _run_with_its_pin,
    ("result", 1): _result_with_facts_as_fields,
    ("journal", 1): _journal_with_command,
    ("carried item", 1): _item_with_marked_fingerprints,
    ("stopped command", 1): _stopped_command_with_steps,
}


def migrated(model: type[BaseModel], document: object, origin: object) -> object:
    """The parsed file, in the model's current version."""
    if "version" not in model.model_fields or not isinstance(document, dict):
        return document
    current, stored = model.model_fields["version"].default, document.get("version", 1)
    if type(stored) is not int or stored < 1:
        cause = "is in quotes" if isinstance(stored, str) else "is not a whole number from 1 up"
        raise Failure(f"The version in {origin} {cause}.", "Write the number bare, as in `version = 1`.")
    if stored > current:
        raise Failure(
            f"{origin} is from a newer release: it has version {stored}, and this release reads up to {current}.",
            "Update llama-suffix.",
        )
    for version in range(stored, current):
        step = STEPS[model.format_name, version]  # type: ignore[attr-defined]
        try:
            document = step(document) | {"version": version + 1}
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Failure(f"{origin} is damaged: it is not as version {version} was.", "Move the file away.") from error
    return document
