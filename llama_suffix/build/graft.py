"""The stock whose ggml libraries and run-time a graft takes, and whether they fit the work tree. It is only read."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llama_suffix.build import stage
from llama_suffix.build.plan import BuildPlan
from llama_suffix.core import console, process
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.files import scratch_folder
from llama_suffix.core.hints import again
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


def open_stock(project: Project) -> Stock:
    """The stock that the settings name, else upstream's release, once it is known to fit."""
    pin, folder = project.pin, _folder(project)
    if not (server := folder / SERVER).exists():
        raise Failure(f"The stock in {folder} is for another operating system.", _ANOTHER)
    machine = libraries.read(server).machine
    own = libraries.Closure([server], [folder], machine).files
    if not any(map(_CPU_BACK_END.fullmatch, libraries_in(folder).keys() - own.keys())):
        raise Failure(f"The stock in {folder} has no loadable back ends (it lacks GGML_BACKEND_DL=ON).", _ANOTHER)
    with scratch_folder() as copy:  # without the back ends, which would open the cards even for --version
        libraries.copy_into(copy, own.values())
        done = process.run([copy / SERVER, "--version"], cwd=copy, env=bare_environment(), timeout=120, check=False)
    if not (found := _VERSION.search(output := done.stdout + done.stderr)):
        raise Failure(f"The stock in {folder} does not run (exit {done.returncode}):\n{process.tail(output)}", _ANOTHER)
    tag, commit = f"b{found[1] or found[3]}", found[2] or found[4]
    # A shallow clone counts its commits wrongly, so the pinned commit also proves the tag.
    if tag != pin.tag and not (len(commit) >= 7 and (pin.commit or "").startswith(commit)):
        theirs, fix = (tag, _ANOTHER) if pin.tag else (f"{tag} ({commit})", _BUILD_ONE)
        raise Failure(
            f"The stock in {folder} is {theirs}, but the pin is {pin.name}, so their ggml may not match.", fix
        )
    stock = Stock(folder, f"{pin.name} ({commit})")
    libraries.Closure(stock.files.values(), [folder], machine)  # so that a damaged stock is noticed before the compile
    return stock


def describe_stock(project: Project) -> str:
    """For `doctor`, which downloads and unpacks nothing."""
    if not project.config.graft.stock:
        return f"{asset_for(project.pin)}, which the build downloads once"
    if _is_archive(named := project.path(project.config.graft.stock)):
        return f"{named}, which the build unpacks and checks"
    return f"{open_stock(project).build} in {named}"


def _folder(project: Project) -> Path:
    if not project.config.graft.stock:
        return server_folder(releases.downloaded(project.pin.name, asset_for(project.pin)))
    if not (named := project.path(project.config.graft.stock)).exists():
        raise Failure(f"The stock {named} does not exist.", _ANOTHER)
    place = releases.unpacked(named) if _is_archive(named) else named
    return server_folder(place) if place.is_dir() else place.parent


def _is_archive(stock: Path) -> bool:
    return stock.is_file() and stock.name.lower() not in SERVER_NAMES


def run_time_for(plan: BuildPlan) -> Stock:
    """A stage says in its manifest what it was built from. Any other folder is taken for upstream's ggml."""
    named = open_stock(plan.project) if plan.project.config.graft.stock else None  # nothing is downloaded in vain
    staged = stage.Stage.holding(named.folder) if named else None
    if not (named and staged) or staged.manifest.ggml_changes is None:
        if plan.ggml_changes:
            cause = f"The fork changes {_changed_files(plan)}, but a graft would run stock's ggml in its place."
            raise Failure(cause, _advice(plan))
        if staged and staged.manifest.series_hash:
            console.warn(f"{staged.path} is from a release that did not record whether its patches changed ggml/.")
    elif difference := _difference(plan, staged.manifest):
        raise Failure(f"The stage {staged.path} was built {difference}, so its ggml does not fit.", _advice(plan))
    elif plan.ggml_changes and (changed := set(stage.changed_files(staged.path, staged.manifest)) & named.files.keys()):
        raise Failure(f"{staged.path} differs from its manifest in: {', '.join(sorted(changed))}.", _advice(plan))
    return named or open_stock(plan.project)


def _difference(plan: BuildPlan, theirs: stage.Manifest) -> str | None:
    pin = plan.project.pin
    if not (theirs.tag == pin.tag if theirs.tag and pin.tag else theirs.commit == pin.commit):
        return f"from {theirs.pin_name}, and the pin is {pin.name}"
    if theirs.ggml_changes == plan.ggml_changes:
        return None
    if not plan.ggml_changes:
        return "with changes to ggml/ that this build does not have"
    how = "with other changes to ggml/" if theirs.ggml_changes else "from upstream's ggml/"
    return f"{how}, and this build changes {_changed_files(plan)}"


def _changed_files(plan: BuildPlan) -> str:
    committed = WorkTree(plan.project.workspace.tree).repo.changed_files(plan.applied.source.base, plan.contents.head)
    return ", ".join(sorted({name for name in [*committed, *plan.contents.edited] if name.startswith("ggml/")}))


def _advice(plan: BuildPlan) -> str:
    for folder in sorted(plan.project.workspace.stages.glob("*-*")):
        with suppress(Failure):
            if (staged := stage.Stage.holding(folder)) and not _difference(plan, staged.manifest):
                return f"A stage of yours fits. Run {again(stock=folder)}."
    return _BUILD_ONE
