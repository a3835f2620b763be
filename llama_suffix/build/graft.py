"""The stock whose ggml libraries and run-time a graft takes, and whether they fit the work tree. It is only read."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llama_suffix.build import stage
from llama_suffix.build.plan import BuildPlan
from llama_suffix.core import console, process
from llama_suffix.core.command_line import for_shell
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.files import scratch_folder
from llama_suffix.core.project import Project
from llama_suffix.core.settings import Pin
from llama_suffix.llama.environment import bare_environment
from llama_suffix.llama.server_files import SERVER, SERVER_NAMES, libraries_in, server_folder
from llama_suffix.series.worktree import WorkTree
from llama_suffix.toolchain import libraries
from llama_suffix.upstream import releases

_LLAMA = re.compile(r"(lib)?(llama|mtmd)[-.].*", re.IGNORECASE)
_CPU_BACK_END = re.compile(r"(lib)?ggml-cpu[-.].*", re.IGNORECASE)
_VERSION = re.compile(r"^version: (?:.*\(build (\d+), commit (\w+)\)|(\d+) \((\w+)\))", re.MULTILINE)
_ANOTHER = "Set graft.stock to another release, or remove it to download the right one."
_BUILD_ONE = (
    f"A graft needs ggml libraries that were built from the same source. Build them once, with `{PROGRAM} build "
    "--profile sycl` or another full profile, and name that stage with --stock or graft.stock."
)


@dataclass(frozen=True)
class Stock:
    folder: Path
    build: str

    @property
    def files(self) -> dict[str, Path]:
        """Every ggml library and the run-time, but none of llama.cpp's own programs and libraries."""
        tools = [*self.folder.glob("*.spv"), *self.folder.glob("sycl-ls"), *self.folder.glob("sycl-ls.exe")]
        found = libraries_in(self.folder) | {path.name: path for path in tools}
        return {name: path for name, path in found.items() if not _LLAMA.fullmatch(name)}


def asset_for(pin: Pin) -> str:
    if not pin.tag:
        raise Failure(f"The pin {pin.name} has no tag, so there is no official build to graft onto.", _BUILD_ONE)
    if asset := releases.asset_name(pin.tag, "graft"):
        return asset
    raise Failure(
        "llama.cpp has no official build for this kind of machine to graft onto.", "Set graft.stock to a stock build."
    )


def open_stock(project: Project, pin: Pin) -> Stock:
    """The stock that the settings name, else upstream's release, once it is known to fit."""
    folder = _folder(project, pin)
    server = folder / SERVER
    if not server.exists():
        raise Failure(f"The stock in {folder} is for another operating system.", _ANOTHER)
    machine = libraries.machine_of(server)
    own = libraries.Closure({server.name: server}, [folder], machine).files
    loadable = libraries_in(folder).keys() - own.keys()
    if not any(map(_CPU_BACK_END.fullmatch, loadable)):
        raise Failure(f"The stock in {folder} has no loadable back ends (it lacks GGML_BACKEND_DL=ON).", _ANOTHER)
    number, commit = _version(own, folder)
    # A shallow clone counts its commits wrongly, so the pinned commit also proves the tag.
    if f"b{number}" != pin.tag and not (len(commit) >= 7 and (pin.commit or "").startswith(commit)):
        theirs = f"b{number}" if pin.tag else f"b{number} ({commit})"
        raise Failure(
            f"The stock in {folder} is {theirs}, but the pin is {pin.name}, so their ggml may not match.",
            _ANOTHER if pin.tag else _BUILD_ONE,
        )
    stock = Stock(folder, f"{pin.name} ({commit})")
    libraries.Closure(stock.files, [folder], machine)  # so that a damaged stock is noticed before the compile
    return stock


def describe_stock(project: Project, pin: Pin) -> str:
    """For `doctor`, which downloads and unpacks nothing."""
    if not project.config.graft.stock:
        return f"{asset_for(pin)}, which the build downloads once"
    if _is_archive(named := project.path(project.config.graft.stock)):
        return f"{named}, which the build unpacks and checks"
    stock = open_stock(project, pin)
    return f"{stock.build} in {stock.folder}"


def _folder(project: Project, pin: Pin) -> Path:
    if not project.config.graft.stock:
        return server_folder(releases.downloaded(pin.name, asset_for(pin)))
    named = project.path(project.config.graft.stock)
    if not named.exists():
        raise Failure(f"The stock {named} does not exist.", _ANOTHER)
    if _is_archive(named):
        return server_folder(releases.unpacked(named))
    return server_folder(named) if named.is_dir() else named.parent


def _is_archive(stock: Path) -> bool:
    return stock.is_file() and stock.name.lower() not in SERVER_NAMES


def _version(server_files: Mapping[str, Path], origin: Path) -> tuple[int, str]:
    """Run a copy without the back ends, since they would open the cards even for --version."""
    with scratch_folder() as folder:
        libraries.copy_into(folder, server_files)
        done = process.run([folder / SERVER, "--version"], cwd=folder, env=bare_environment(), timeout=120, check=False)
    output = done.stdout + done.stderr
    if not (found := _VERSION.search(output)):
        raise Failure(f"The stock in {origin} does not run (exit {done.returncode}):\n{process.tail(output)}", _ANOTHER)
    return int(found[1] or found[3]), found[2] or found[4]


def run_time_for(plan: BuildPlan) -> Stock:
    """A stage says in its manifest what it was built from. Any other folder is taken for upstream's ggml."""
    if not plan.project.config.graft.stock:
        _require_upstreams_ggml(plan)
    stock = open_stock(plan.project, plan.pin)
    staged = stage.Stage.holding(stock.folder)
    if staged is None or staged.manifest.ggml_changes is None:
        _require_upstreams_ggml(plan)
        if staged and staged.manifest.series_hash:
            console.warn(f"{stock.folder} is from a release that did not record whether its patches changed ggml/.")
    elif difference := _difference(plan, staged.manifest):
        raise Failure(f"The stage {stock.folder} was built {difference}, so its ggml does not fit.", _advice(plan))
    elif plan.ggml_changes and (changed := set(stage.changed_files(staged.path, staged.manifest)) & stock.files.keys()):
        raise Failure(f"{stock.folder} differs from its manifest in: {', '.join(sorted(changed))}.", _advice(plan))
    return stock


def _difference(plan: BuildPlan, theirs: stage.Manifest) -> str | None:
    if not (theirs.tag == plan.pin.tag if theirs.tag and plan.pin.tag else theirs.commit == plan.pin.commit):
        return f"from {theirs.pin_name}, and the pin is {plan.pin.name}"
    if theirs.ggml_changes == plan.ggml_changes:
        return None
    if not plan.ggml_changes:
        return "with changes to ggml/ that this build does not have"
    how = "with other changes to ggml/" if theirs.ggml_changes else "from upstream's ggml/"
    return f"{how}, and this build changes {_changed_files(plan)}"


def _require_upstreams_ggml(plan: BuildPlan) -> None:
    if plan.ggml_changes:
        raise Failure(
            f"The fork changes {_changed_files(plan)}, but a graft would run stock's ggml in its place.", _advice(plan)
        )


def _changed_files(plan: BuildPlan) -> str:
    committed = WorkTree(plan.workspace.tree).repo.changed_files(plan.applied.source.base, plan.contents.head)
    return ", ".join(sorted({name for name in [*committed, *plan.contents.edited] if name.startswith("ggml/")}))


def _advice(plan: BuildPlan) -> str:
    for folder in sorted(plan.workspace.stages.glob("*-*")):
        with suppress(Failure):
            if (staged := stage.Stage.holding(folder)) and not _difference(plan, staged.manifest):
                return f"A stage of yours fits. Add `{for_shell(['--stock', folder])}`."
    return _BUILD_ONE
