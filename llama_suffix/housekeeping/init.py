"""Writes an editable copy of the bundled pin, series, templates and definitions."""

from pathlib import Path

from llama_suffix.core.errors import Failure
from llama_suffix.core.files import write_atomic
from llama_suffix.core.project import BUNDLED, CONFIG, LOCAL_CONFIG, RESOURCES

_FOR_GIT = {".gitignore": f"/.work/\n/{LOCAL_CONFIG}\n", ".gitattributes": "*.patch -text\n"}


def init(folder: Path) -> None:
    """fork.toml is written last, so that an interrupted copy is no project yet, and can be finished."""
    bundled = _files_under(BUNDLED)
    present = _files_under(folder)
    taken = {name.parts[0] for name, content in present.items() if bundled.get(name) != content or name.name == CONFIG}
    if taken:
        raise Failure(
            f"{folder} already has {', '.join(sorted(taken))}.", "Run `llama-suffix init` in an empty folder."
        )
    for_git = {Path(name): text.encode() for name, text in _FOR_GIT.items() if not (folder / name).exists()}
    for name, content in sorted((bundled | for_git).items(), key=lambda file: file[0].name == CONFIG):
        write_atomic(folder / name, content)


def _files_under(root: Path) -> dict[Path, bytes]:
    paths = [path for name in RESOURCES for path in (root / name, *(root / name).rglob("*")) if path.is_file()]
    return {path.relative_to(root): path.read_bytes() for path in paths if path.suffix not in (".pyc", ".partial")}
