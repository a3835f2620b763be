"""Removes what the tool made and can make again. Records, backups and the user's commits stay."""

from contextlib import suppress
from pathlib import Path

import psutil

from llama_suffix import console
from llama_suffix.build import stage
from llama_suffix.errors import Failure
from llama_suffix.files import read_text, remove_tree
from llama_suffix.gitrepo import Repo
from llama_suffix.project import Project, cache_dir
from llama_suffix.series.worktree import BRANCH, WorkTree

_CACHE_FOLDERS = ("sources", "models", "releases")


def clean(project: Project, *, everything: bool, cache: bool) -> list[Path]:
    main = project.workspace
    with main.lock():
        if main.rebase_state.exists():
            raise Failure("A rebase is in progress.", "Run `invoke rebase --continue` or `invoke rebase --abort`.")
        stock, rebase = main.nested("stock"), main.nested("rebase")
        doomed = [folder for each in (main, stock, rebase) for folder in (each.root / "b", each.logs)]
        for workspace in (main, stock):
            spared = set() if everything else stage.current_paths(workspace)
            doomed += [path for path in workspace.stages.glob("*") if path.is_dir() and path not in spared]
        if everything:
            WorkTree(main.tree).require_no_own_work()
            doomed += [each.tree for each in (main, stock, rebase) if (each.tree / ".git").is_dir()]
        if cache:
            doomed += [cache_dir() / name for name in _CACHE_FOLDERS]

        removed = []
        for folder in filter(Path.exists, doomed):
            if reason := _reason_to_keep(project, folder):
                console.warn(f"Kept {folder}: {reason}.")
            else:
                remove_tree(folder)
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
    if (folder / stage.MANIFEST).exists() and any(folder.name in read_text(config) for config in configs):
        return "llama-swap's config names it"
    if (folder / ".git").is_dir():
        refs = set(Repo(folder).lines("for-each-ref", "--format=%(refname)"))
        if own := sorted(refs - {f"refs/heads/{BRANCH}", "refs/tags/base"}):
            return f"it holds {', '.join(own)}"
    return None
