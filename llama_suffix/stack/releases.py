"""The files of a release, which `init` writes. An upgrade needs them to tell the user's edits from its own."""

import lzma
from collections import Counter
from pathlib import Path
from typing import Literal

from llama_suffix.core.errors import Failure
from llama_suffix.core.files import write_atomic
from llama_suffix.core.project import BUNDLED, CONFIG, LOCAL_CONFIG, RESOURCES, Project
from llama_suffix.core.reading import Strict, parse_json, reading, validate
from llama_suffix.series.patch_folder import without_number

Release = dict[str, bytes]  # the content of each file, by its path from the project's folder

RECORD = ".llama-suffix-release.xz"
# What `init` wrote at each commit that changed it, from the first release until `init` began to write RECORD.
_BEFORE_RECORDS = Path(__file__).with_name("earlier-releases.xz")
_FOR_GIT = {".gitignore": f"/.work/\n/{LOCAL_CONFIG}\n/weekly-answer.txt\n", ".gitattributes": "*.patch -text\n"}


class _Packed(Strict):
    version: Literal[1] = 1
    releases: dict[str, dict[str, str]]  # the bytes are spelt as Latin-1


def files_under(root: Path) -> Release:
    paths = [path for name in RESOURCES for path in (root / name, *(root / name).rglob("*")) if path.is_file()]
    wanted = (path for path in sorted(paths) if path.suffix not in (".pyc", ".partial"))
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in wanted}


def installed() -> Release:
    return files_under(BUNDLED)


def earlier_releases() -> dict[str, Release]:
    return _unpack(_BEFORE_RECORDS)


def record_of(release: Release) -> bytes:
    spelt = {name: data.decode("latin-1") for name, data in release.items()}
    return lzma.compress(_Packed(releases={"project": spelt}).model_dump_json().encode())


def init(folder: Path) -> None:
    """fork.toml is written last, so that an interrupted copy is no project yet, and can be finished."""
    bundled, present = installed(), files_under(folder)
    taken = {name.split("/")[0] for name, content in present.items() if bundled.get(name) != content or name == CONFIG}
    if taken:
        raise Failure(
            f"{folder} already has {', '.join(sorted(taken))}.",
            "Name an empty folder with --folder. If that one is a project, `llama-suffix upgrade` there updates it.",
        )
    for_git = {name: text.encode() for name, text in _FOR_GIT.items() if not (folder / name).exists()}
    files = bundled | for_git | {RECORD: record_of(bundled)}
    for name in sorted(files, key=lambda name: name == CONFIG):
        write_atomic(folder / name, files[name])


def release_of(root: Path, newest: Release) -> Release:
    """The one that the project records, or else the one that its files are closest to."""
    candidates = [*_unpack(root / RECORD).values()] if (root / RECORD).exists() else []
    if not candidates:
        candidates = [*earlier_releases().values(), newest]
    ours = _lines(files_under(root))
    return min(candidates, key=lambda release: ((lines := _lines(release)) - ours).total() + (ours - lines).total())


def is_clone(root: Path) -> bool:
    return (root / "llama_suffix" / "cli.py").exists()


def changed_since(project: Project) -> list[str]:
    """The files that the installed release has changed since the one that `init` or `upgrade` wrote."""
    if is_clone(project.root) or project.resource("patches") != project.root / "patches":
        return []
    newest = installed()
    ours = release_of(project.root, newest)
    if not any((project.root / name).exists() for name in ours if name.endswith((".patch", "/patch.toml"))):
        return []  # the series is wholly the user's
    return [name for name in ours | newest if ours.get(name) != newest.get(name) and name != CONFIG]


def has_older_series(project: Project) -> bool:
    return any(name.startswith(("patches/", "templates/")) for name in changed_since(project))


def _lines(files: Release) -> Counter[tuple[str, bytes]]:
    return Counter(
        (without_number(Path(name).name), line) for name, data in files.items() for line in data.splitlines()
    )


def _unpack(path: Path) -> dict[str, Release]:
    next_step = "Restore it. If you delete it, the release is worked out from your files."
    try:
        with reading(path):
            text = lzma.decompress(path.read_bytes()).decode()
    except lzma.LZMAError:
        raise Failure(f"{path} is damaged.", next_step) from None
    releases = validate(_Packed, parse_json(text, path, next_step), path).releases
    return {key: {name: data.encode("latin-1") for name, data in files.items()} for key, files in releases.items()}
