"""Removes what the tool made and can make again. Records, backups and the user's commits stay."""

from contextlib import nullcontext, suppress
from pathlib import Path

import psutil

from llama_suffix.build import stage
from llama_suffix.core import console
from llama_suffix.core.files import HALF_REMOVED, remove
from llama_suffix.core.git import Repo
from llama_suffix.core.project import Project, cache_dir
from llama_suffix.core.reading import read_text
from llama_suffix.core.settings import SHORT_COMMIT
from llama_suffix.series.worktree import BRANCH, WorkTree
from llama_suffix.swap.promotions import all_promotions, in_effect

# Only names that we make are matched, since the work folder and the cache may also hold the user's files.
_PIN_NAMES = ("b[0-9]*", "[0-9a-f]" * SHORT_COMMIT + "-*")
_IN_CACHE = (
    "sources/b[0-9]*-git-*",
    "sources/b[0-9]*-archive-*",
    "sources/commit-git-*",
    "sources/boringssl-*",
    *(f"web-ui/{name}" for name in _PIN_NAMES),
    "releases/b[0-9]*",
    "releases/local/*",
    "models/tiny-mtp-*",
    "models/vocabulary-v*.json",
)
_LOGS = ("build-*.log", "smoke-*.log", "check.log")


def clean(project: Project, *, everything: bool, cache: bool, dry: bool = False) -> list[Path]:
    """Returns what was removed, or with `dry` what would be."""
    main = project.workspace
    with nullcontext() if dry else main.lock():
        main.require_no_rebase()
        stock, rebase = main.nested("stock"), main.nested("rebase")
        doomed = []
        for each in (main, stock, rebase):
            doomed += [path for depth in ("", "*/") for path in each.root.glob(f"{depth}*{HALF_REMOVED}")]
            doomed += [
                path.parent for name in ("configured", "CMakeCache.txt") for path in each.root.glob(f"b/*/{name}")
            ]
            doomed += [log for pattern in _LOGS for log in each.logs.glob(pattern)]
            stages = {path.parent for name in _PIN_NAMES for path in each.stages.glob(f"{name}/{stage.MANIFEST}")}
            doomed += sorted(stages if everything else stages - stage.current_paths(each))
        if everything:
            WorkTree(main.tree).require_no_own_work()
            doomed += [each.tree for each in (main, stock) if WorkTree(each.tree).applied()]
            doomed += [rebase.tree] if (rebase.tree / ".git").is_dir() else []
        doomed += [each.folder / "server" for each in all_promotions(project) if not each.may_serve]
        if cache:
            doomed += [path for pattern in _IN_CACHE for path in cache_dir().glob(pattern)]

        removed = []
        for folder in filter(Path.exists, dict.fromkeys(doomed)):
            if not folder.name.endswith(HALF_REMOVED) and (reason := _reason_to_keep(project, folder)):
                console.warn(f"Kept {folder}: {reason}.")
                continue
            if not dry:
                remove(folder)
            removed.append(folder)
        return removed


def _reason_to_keep(project: Project, folder: Path) -> str | None:
    for each in psutil.process_iter():
        with suppress(psutil.Error):
            if Path(each.exe()).is_relative_to(folder.resolve()):
                return f"process {each.pid} runs from it"
    swap = project.config.swap
    configs = [project.path(swap.config)] if swap.config else []
    configs += project.path(swap.config_dir).glob("*.y*ml") if swap.config_dir else []
    is_promoted = folder.is_relative_to(project.workspace.promotions)
    if is_promoted or (folder / stage.MANIFEST).exists():
        name = folder.parent.name if is_promoted else folder.name
        undoable = [*(each for each in all_promotions(project) if each.may_serve), *in_effect(project)]
        ways_back = [each.config_before for each in undoable if each.config_before.exists()]
        for reason, files in {"llama-swap's config names it": configs, "a rollback would need it": ways_back}.items():
            if any(name in read_text(file) for file in files):
                return reason
    settings = {"graft.stock": project.config.graft.stock, "gate.baseline": project.config.gate.baseline}
    for key, named in settings.items():
        if named and (folder / stage.MANIFEST).exists() and folder.name in Path(named).parts:
            return f"{key} names it"
    if (folder / ".git").is_dir():
        refs = set(Repo(folder).lines("for-each-ref", "--format=%(refname)"))
        if own := sorted(refs - {f"refs/heads/{BRANCH}", "refs/tags/base"}):
            return f"it holds {', '.join(own)}"
        if ignored := Repo(folder).lines("ls-files", "--others", "--ignored", "--exclude-standard", "--directory"):
            return f"it holds {', '.join(ignored[:3])}"
        if any(folder.glob(".git/rr-cache/*/postimage*")):
            return "it holds your remembered resolutions of conflicts"
    return None
