"""Where things stand and what to run next. Reading it changes nothing."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llama_suffix.build import stage
from llama_suffix.build.plan import BuildPlan, BuildRequest
from llama_suffix.core import journal
from llama_suffix.core.errors import Failure
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.core.project import Project
from llama_suffix.core.settings import SHORT_COMMIT
from llama_suffix.housekeeping.pull import Pull
from llama_suffix.housekeeping.releases import has_older_series
from llama_suffix.llama.known_flags import learn_synonyms
from llama_suffix.llama.server_files import binary_fingerprint
from llama_suffix.measure.standing import Standing, gate_standing
from llama_suffix.series.carried import read_items
from llama_suffix.series.patch_folder import read_series
from llama_suffix.series.sync import inputs_of
from llama_suffix.series.worktree import WorkTree
from llama_suffix.setups import SetupChoice, resolve_setup
from llama_suffix.swap.config import SwapConfig
from llama_suffix.swap.promotions import in_effect
from llama_suffix.toolchain.profile import load_profile
from llama_suffix.upstream import tested


@dataclass(frozen=True)
class Status:
    pin: str
    tag: str | None
    commit: str | None
    tested: str | None  # how to move to a newer commit that this release was tested on
    source: str | None
    patches: int
    carried: list[str]
    tree: Path
    unexported: str | None
    profile: str | None
    stage: Path | None
    server: Path | None
    built_without: list[str]
    up_to_date: bool
    gate: str
    gate_reason: str
    serving: list[str]
    rebase_in_progress: bool
    unfinished_change: bool
    pull_conflicts: list[str]
    next: str


def read_status(project: Project, profile: str | None = None) -> Status:
    workspace = project.workspace
    tree = WorkTree(workspace.tree)
    applied, own = tree.applied(), tree.pending_work()
    staged = stage.current(workspace, load_profile(project, profile).name if profile else None)
    pull = Pull.stopped_in(project.root)
    up_to_date = staged is not None and not pull and _is_up_to_date(project, tree, staged)
    gate = _gate(project, staged.server) if staged and staged.server.exists() else Standing("none", "nothing is built")
    stopped = workspace.stopped_command()
    built_as = staged.manifest.profile if staged else profile
    unfinished = journal.is_unfinished(project.root)
    patches = project.resource("patches")
    steps = (
        (unfinished, f"{PROGRAM} export" if own else f"{PROGRAM} apply"),
        (stopped, f"{PROGRAM} {stopped} --continue"),
        (pull, f"{PROGRAM} upgrade"),
        (not up_to_date, f"{PROGRAM} build" + (f" --profile {built_as}" if built_as else "")),
        (own, f"{PROGRAM} export"),
        (not gate.passed, f"{PROGRAM} gate"),
    )
    return Status(
        pin=project.pin.name,
        tag=project.pin.tag,
        commit=project.pin.commit,
        tested=_tested(project),
        source=applied.source.kind if applied else None,
        patches=len(list(patches.glob("*.patch")) if unfinished or pull else read_series(patches)),
        carried=[] if unfinished else [item.name for item in read_items(project)],
        tree=workspace.tree,
        unexported=own,
        profile=staged.manifest.profile if staged else None,
        stage=staged.path if staged else None,
        server=staged.server if staged else None,
        built_without=staged.manifest.without if staged else [],
        up_to_date=up_to_date,
        gate=gate.state,
        gate_reason=gate.reason,
        serving=_serving(project),
        rebase_in_progress=stopped is not None,
        unfinished_change=unfinished,
        pull_conflicts=pull.conflicts if pull else [],
        next=next((step for due, step in steps if due), f"{PROGRAM} bench"),
    )


def _tested(project: Project) -> str | None:
    if not (commit := tested.newer_than(project.pin)):
        return None
    first = f"`{PROGRAM} upgrade` and then " if has_older_series(project) else ""
    return f"{commit[:SHORT_COMMIT]} is newer than the pin. To move there, run {first}`{PROGRAM} rebase --onto tested`."


def _gate(project: Project, server: Path) -> Standing:
    """For the configured set-up, if there is one that can be read."""
    binary, measure = binary_fingerprint(server), project.config.measure
    of_any = gate_standing(project, binary, None)
    if of_any.run and (measure.from_swap or measure.setup or measure.model):
        with suppress(Failure):
            learn_synonyms(server, binary)
            return gate_standing(project, binary, resolve_setup(project, SetupChoice()))
    return of_any


def _serving(project: Project) -> list[str]:
    """As llama-swap's config has it."""
    serving = {}
    with suppress(Failure):
        if name := project.config.measure.from_swap:
            entry = SwapConfig.of(project).entry(name)
            serving[entry.id] = f"{entry.id} runs {entry.command(filled=False).program}"
    for promotion in reversed(in_effect(project)):
        record = promotion.record
        doubts = [" without a passing gate"] * record.evidence.gate_skipped + [" and not checked"] * (
            not record.finished
        )
        when = f"promoted on {record.started:%Y-%m-%d %H:%M} UTC{''.join(doubts)}"
        serving[record.id] = f"{record.id} runs {record.binary} ({promotion.name}, {when})"
    return list(serving.values())


def _is_up_to_date(project: Project, tree: WorkTree, staged: stage.Stage) -> bool:
    applied = tree.applied()
    if not (applied and applied.complete and applied.source.satisfies(project.pin, None)):
        return False
    profile = load_profile(project, staged.manifest.profile)
    plan = BuildPlan(project, project.workspace, project.pin, profile, applied, tree.contents())
    if not set(BuildRequest().programs(project)) <= set(staged.manifest.programs):
        return False
    applied_is_current = plan.unexported or applied.inputs_hash == inputs_of(project)
    return applied_is_current and stage.built_from(project.workspace, profile.name, plan.inputs) is not None
