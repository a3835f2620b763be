"""The project's files as they must be after a rebase, with their comments and layout kept."""

import codecs
from collections.abc import Collection
from pathlib import Path

import tomlkit

from llama_suffix.core.project import CONFIG, LOCAL_CONFIG
from llama_suffix.core.reading import toml_text
from llama_suffix.core.settings import Pin


def config_files(root: Path, pin: Pin, upstreams_commit: str | None) -> dict[Path, bytes | None]:
    values = {"tag": pin.tag, "commit": pin.commit or "", "archive_sha256": pin.archive_sha256 or ""}
    files: dict[Path, bytes | None] = {}
    for path in (root / LOCAL_CONFIG, root / CONFIG):
        document = tomlkit.parse(toml_text(path, holds_paths=True)) if path.exists() else tomlkit.document()
        upstream = document.get("upstream", {})
        # The local file follows only where it overrides the pin.
        if changed := {key: new for key, new in values.items() if key in upstream or (new and path.name == CONFIG)}:
            upstream.update(changed)
            files[path] = _saved_like(path, document)
        if "commit" in changed and upstreams_commit:
            values["commit"] = upstreams_commit  # one machine's mirror, with commits of its own, stays in its file
    return files


def groups_file(patches: Path, dropped: Collection[str]) -> dict[Path, bytes | None]:
    path = patches / "groups.toml"
    if not (dropped and path.exists()):
        return {}
    document = tomlkit.parse(toml_text(path, holds_paths=False))
    for group in document.get("group", []):
        for subject in set(dropped) & set(group.get("patches", [])):
            group["patches"].remove(subject)
    return {path: _saved_like(path, document)}


def _saved_like(path: Path, document: tomlkit.TOMLDocument) -> bytes:
    before = path.read_bytes()
    text = document.as_string().replace("\n", "\r\n" if b"\r\n" in before else "\n")
    return text.encode("utf-8-sig" if before.startswith(codecs.BOM_UTF8) else "utf-8")
