"""The fork as files: the carried items, the series, its groups and the pin. The user's comments in them stay."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import tomlkit

from llama_suffix.core.git import Repo
from llama_suffix.core.journal import Files
from llama_suffix.core.project import CONFIG, LOCAL_CONFIG, Project
from llama_suffix.core.reading import saved_like, toml_text
from llama_suffix.core.settings import Pin
from llama_suffix.series import carried, mail
from llama_suffix.series.change import Change, describe
from llama_suffix.series.patch_folder import read_patch, read_series, retired_patch, series_files
from llama_suffix.upstream.source import known_proofs

Stack = Mapping[Path, bytes]

_NAME_LENGTH = 60


def read_stack(project: Project) -> dict[Path, bytes]:
    """In the order in which they are applied."""
    folder = project.resource("patches")
    of_items = {path: read_patch(path) for item in carried.read_items(project) for path in item.patches}
    return of_items | {folder / name: patch for name, patch in read_series(folder).items()}


def format_stack(project: Project, repo: Repo, base: str, tip: str) -> dict[Path, bytes]:
    """The commits as the files that they are to be stored in."""
    changes = describe(repo, f"{base}..{tip}")
    slugs = dict(line.split(" ", 1) for line in repo.lines("log", "--format=%H %f", f"{base}..{tip}"))
    folders = carried.folders_for(project, dict.fromkeys(each.item for each in changes.values() if each.item))
    counts: Counter[str | None] = Counter()
    # Windows takes two names that differ only in case for one file, so the name on disk stays.
    spelt = {
        str(path).lower(): path
        for each in (project.resource("patches"), *folders.values())
        for path in each.glob("*.patch")
    }
    stack, parent = {}, base
    for commit, change in changes.items():
        counts[change.item] += 1
        folder = folders[change.item] if change.item else project.resource("patches")
        path = folder / f"{counts[change.item]:04}-{slugs[commit][:_NAME_LENGTH].rstrip('-.')}.patch"
        path = spelt.get(str(path).lower(), path)
        if change.template and repo.tree_of(commit) == repo.tree_of(parent):
            stack[path], parent = retired_patch(change.template), commit
            continue
        plain = replace(change, item=None)
        stack[path] = mail.format_commit(
            repo, plain.commit(repo, repo.tree_of(commit), parent) if change.item else commit, plain
        )
        # A carried change to a file shifts the line numbers of every later patch to it. Rewriting those
        # patches for that alone would make `git pull` conflict.
        on_disk = read_patch(path) if folders and path.exists() else stack[path]
        if on_disk != stack[path] and _gives(repo, on_disk, parent, commit, plain):
            stack[path] = on_disk
        parent = commit
    return stack


def _gives(repo: Repo, patch: bytes, parent: str, commit: str, change: Change) -> bool:
    """Whether plain `git am` of the patch makes this commit."""
    stored = mail.parse(repo, change.name, patch)
    if b"\r" in patch or not stored.diffs or replace(stored, diffs=()) != change:
        return False
    with repo.scratch_index(parent) as index:
        applies = index.attempt("apply", "--cached", "--whitespace=nowarn", stdin=stored.diffs[0]) is not None
        return applies and index.text("write-tree") == repo.tree_of(commit)


def stack_files(project: Project, stack: Stack, records: Mapping[str, carried.Record]) -> Files:
    """What to write, or with None to delete, for the project to hold exactly `stack`, and the new `records`."""
    series = project.resource("patches")
    present = {item.name: item for item in carried.read_items(project)}
    files: Files = {path: None for item in present.values() for path in (*item.patches, item.folder / carried.RECORD)}
    for item in map(carried.Item, dict.fromkeys(path.parent for path in stack if path.parent != series)):
        before = present.get(item.name, item).folder / carried.RECORD
        record = records.get(item.name)
        is_kept = record is None and before.exists()
        content = before.read_bytes() if is_kept else carried.record_file(before, record or carried.Record())
        files[item.folder / carried.RECORD] = content
    files |= {path: patch for path, patch in stack.items() if path.parent != series}
    return files | series_files(series, {path.name: patch for path, patch in stack.items() if path.parent == series})


def config_files(project: Project, pin: Pin) -> Files:
    upstreams_commit = known_proofs(project, pin.name).commit
    values = {key: getattr(pin, key) or "" for key in ("tag", "commit", "archive_sha256", "described")}
    files: Files = {}
    for path in (project.root / LOCAL_CONFIG, project.root / CONFIG):
        document = tomlkit.parse(toml_text(path, holds_paths=True)) if path.exists() else tomlkit.document()
        upstream = document.get("upstream", {})
        # The local file follows only where it overrides the pin.
        if changed := {key: new for key, new in values.items() if key in upstream or (new and path.name == CONFIG)}:
            upstream.update(changed)
            if not pin.described:
                upstream.pop("described", None)
            files[path] = saved_like(path, document.as_string())
        if "commit" in changed and upstreams_commit:
            values["commit"] = upstreams_commit  # one machine's mirror, with commits of its own, stays in its file
    return files


def groups_file(project: Project, patches: Path, dropped: Collection[str]) -> Files:
    """That of the folder `patches`, without the dropped subjects."""
    source, target = patches / "groups.toml", project.root / "patches" / "groups.toml"
    if not (dropped and source.exists()):
        return {}
    document = tomlkit.parse(toml_text(source, holds_paths=False))
    for group in document.get("group", []):
        for subject in set(dropped) & set(group.get("patches", [])):
            group["patches"].remove(subject)
    return {target: saved_like(source, document.as_string())}
