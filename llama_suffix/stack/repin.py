"""The pin in the settings, and the patches in groups.toml, changed with their comments and layout kept."""

from collections.abc import Collection
from pathlib import Path

import tomlkit

from llama_suffix.core.journal import Files
from llama_suffix.core.project import CONFIG, LOCAL_CONFIG, Project
from llama_suffix.core.reading import saved_like, toml_text
from llama_suffix.core.settings import Pin
from llama_suffix.upstream.source import known_proofs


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
