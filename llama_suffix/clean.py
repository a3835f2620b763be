"""Removes what the tool made and can make again. Records, backups and whatever is the user's stay."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil

from llama_suffix.build import stage
from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import HALF_REMOVED, remove
from llama_suffix.core.git import Repo
from llama_suffix.core.listings import Listing, all_but, listing_of, unlisted
from llama_suffix.core.project import Project, cache_dir
from llama_suffix.core.reading import load_json, read_text
from llama_suffix.core.settings import SHORT_COMMIT
from llama_suffix.series.worktree import BRANCH, WorkTree
from llama_suffix.swap.promotions import all_promotions, in_effect
from llama_suffix.toolchain import cmake

# Only names that we make are matched, since the work folder and the cache may also hold the user's files.
_PIN_NAMES = ("b[0-9]*", "[0-9a-f]" * SHORT_COMMIT + "-*")
_SOURCES = ("sources/b[0-9]*-git-*", "sources/b[0-9]*-archive-*", "sources/commit-git-*", "sources/commit-archive-*")
_DOWNLOADS = ("sources/boringssl-*", "releases/b[0-9]*/llama-*", "releases/local/*", "web-ui/*-*")
_MODELS = ("models/tiny-mtp-1.gguf", "models/tiny-mtp-1-Q?_0.gguf", "models/vocabulary-v1-*.json")
_LOGS = ("build-*.log", "smoke-*.log", "check.log")
_DRAFTS = (HALF_REMOVED, ".partial")


def clean(project: Project, *, everything: bool, cache: bool, dry: bool = False) -> list[Path]:
    """Returns what was removed, or with `dry` what would be."""
    with nullcontext(project) if dry else project.locked() as project:
        project.workspace.require_no_rebase()
        if everything:
            WorkTree(project.workspace.tree).require_no_own_work()
        removed = []
        for path in dict.fromkeys([*_in_work_folder(project, everything), *(_in_cache() if cache else [])]):
            try:
                parts = _our_parts(project, path) if path.exists() else []
            except Failure as reason:
                console.warn(f"Kept {path}: {reason.cause}")
                continue
            for part in [] if dry else parts:
                remove(part)
            removed += parts
        return removed


def _in_work_folder(project: Project, everything: bool) -> Iterator[Path]:
    main = project.workspace
    stock, rebase = main.nested("stock"), main.nested("rebase")
    for each in (main, stock, rebase):
        for folder in ("", "b/", "stages/", "promotions/*/"):
            yield from each.root.glob(f"{folder}*{HALF_REMOVED}")
        yield from (path.parent for name in (cmake.STAMP, "CMakeCache.txt") for path in each.root.glob(f"b/*/{name}"))
        yield from (log for pattern in _LOGS for log in each.logs.glob(pattern))
        stages = {path.parent for name in _PIN_NAMES for path in each.stages.glob(f"{name}/{stage.MANIFEST}")}
        yield from sorted(stages if everything else stages - stage.still_needed(each))
    if everything:
        yield from (each.tree for each in (main, stock) if WorkTree(each.tree).applied())
        yield from [rebase.tree] if (rebase.tree / ".git").is_dir() else []
    yield from (each.folder / "server" for each in all_promotions(project) if not each.may_serve)


def _in_cache() -> Iterator[Path]:
    found = (path for pattern in (*_SOURCES, *_DOWNLOADS) for path in cache_dir().glob(pattern))
    yield from sorted(path for path in found if path.is_dir() or path.name.endswith(_DRAFTS))
    yield from (path for pattern in _MODELS for path in cache_dir().glob(pattern))


def _our_parts(project: Project, path: Path) -> list[Path]:
    """What may go of a file or folder, in the order of removal. A failure says why nothing may."""
    if path.is_symlink():
        raise Failure("it is a link of yours.")
    if path.is_file() or path.name.endswith(_DRAFTS):
        return [path]
    for each in psutil.process_iter():
        with suppress(psutil.Error):
            if Path(each.exe()).is_relative_to(path.resolve()):
                raise Failure(f"process {each.pid} runs from it.")
    if (path / ".git").is_dir() and path.name == "tree":
        _require_nothing_of_the_users(path)
        return [path]
    if path.parent.name == "b":
        theirs = cmake.foreign_files(path)
    else:
        _require_unnamed(project, path)
        theirs = _foreign_files(path)
    names = ", ".join(each.relative_to(path).as_posix() for each in theirs)
    if theirs and path in _in_cache():  # a part of it would be taken for the whole
        raise Failure(f"it holds {names}, which you added or changed.")
    if theirs:
        console.warn(f"Kept in {path}, since you added or changed it: {names}")
    # In this order, an interrupted removal leaves nothing that looks whole, and can be repeated.
    parts = sorted(all_but(path, theirs), key=lambda each: (each.name != cmake.STAMP, each.name == stage.MANIFEST))
    return [*parts, *filter(Path.exists, [listing_of(path)])]


def _foreign_files(folder: Path) -> list[Path]:
    if listing_of(folder).exists():
        return unlisted(folder, load_json(Listing, listing_of(folder)).files)
    if not (folder / stage.MANIFEST).exists():
        raise Failure("no manifest lists its files. If you do not need them, delete it yourself.")
    return [path for path in unlisted(folder, stage.Stage.at(folder).manifest.files) if path.name != stage.MANIFEST]


def _require_unnamed(project: Project, folder: Path) -> None:
    name = folder.parent.name if folder.name == "server" else folder.name  # each promotion has a "server"
    swap = project.config.swap
    configs = [project.path(swap.config)] if swap.config else []
    configs += project.path(swap.config_dir).glob("*.y*ml") if swap.config_dir else []
    undoable = [*(each for each in all_promotions(project) if each.may_serve), *in_effect(project)]
    ways_back = [each.config_before for each in undoable if each.config_before.exists()]
    for reason, files in {"llama-swap's config names it.": configs, "a rollback would need it.": ways_back}.items():
        if any(name in read_text(file) for file in files):
            raise Failure(reason)
    for key, named in (("graft.stock", project.config.graft.stock), ("gate.baseline", project.config.gate.baseline)):
        if named and name in Path(named).parts:
            raise Failure(f"{key} names it.")


def _require_nothing_of_the_users(tree: Path) -> None:
    repo = Repo(tree)
    refs = set(repo.lines("for-each-ref", "--format=%(refname)")) - {f"refs/heads/{BRANCH}", "refs/tags/base"}
    files = repo.lines("ls-files", "--others", "--modified", "--directory", "--no-empty-directory")  # ignored ones too
    if own := WorkTree(tree).pending_work() or ", ".join([*sorted(refs), *files[:3]]):
        raise Failure(f"it holds {own}.")
    if any(tree.glob(".git/rr-cache/*/postimage*")):
        raise Failure("it holds your remembered resolutions of conflicts.")
