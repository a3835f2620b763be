"""Where things stand and what to run next. Reading it changes nothing."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from llama_suffix.build import stage
from llama_suffix.build.plan import BuildPlan, with_flags
from llama_suffix.core.command_line import for_shell
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.hints import typed, weekly_line
from llama_suffix.core.project import Project
from llama_suffix.core.settings import SHORT_COMMIT
from llama_suffix.llama.known_flags import flags_of
from llama_suffix.llama.server_files import binary_fingerprint
from llama_suffix.measure.runs import all_runs
from llama_suffix.measure.standing import Standing, gate_standing
from llama_suffix.series.carried import read_items
from llama_suffix.series.patch_folder import inputs_hash
from llama_suffix.series.worktree import BRANCH, WorkTree
from llama_suffix.setups import Setup, SetupChoice, resolve_setup
from llama_suffix.stack.pull import Pull
from llama_suffix.stack.releases import changed_since
from llama_suffix.swap.config import SwapConfig
from llama_suffix.swap.promotions import in_effect
from llama_suffix.toolchain.build_tools import Toolchain
from llama_suffix.toolchain.profile import load_profile
from llama_suffix.upstream import tested

_NEXT_WEEK = weekly_line()


def read_status(project: Project, profile: str | None = None) -> dict[str, Any]:
    """The keys are those of `status --json`."""
    workspace = project.workspace
    tree = WorkTree(workspace.tree)
    applied, own = tree.applied(), tree.pending_work()
    staged = stage.current(workspace, load_profile(project, profile).name if profile else None)
    built_as = staged.manifest.profile if staged else profile
    stock, pull = stage.named_stock(workspace, built_as), Pull.stopped_in(project.root)
    up_to_date = bool(staged) and not pull and _is_up_to_date(with_flags(project, graft={"stock": stock}), built_as)
    gate = _gate(project, staged.server) if staged and staged.server.exists() else Standing("none", "nothing is built")
    stopped, unfinished = workspace.stopped_command(), project.journal.is_unfinished
    patches, is_older = project.resource("patches"), bool(changed_since(project))
    steps = (
        (unfinished, typed("export" if own else "apply")),
        (stopped, typed(f"{stopped}", continue_=True)),
        (pull, typed("upgrade")),
        # Before a build, which the new release would make out of date.
        (is_older, _to_export(tree) if own else typed("upgrade")),
        (not up_to_date, typed("build", **stage.flags_to_rebuild(workspace, project.pin.name, built_as))),
        (own, own and _to_export(tree)),
    )
    return {
        "pin": project.pin.name,
        "tag": project.pin.tag,
        "commit": project.pin.commit,
        "tested": _tested(project, is_older=is_older),
        "source": applied.source.kind if applied else None,
        "patches": len(list(patches.glob("*.patch"))),
        "upgrade_available": is_older,
        "carried": [] if unfinished else [item.name for item in read_items(project)],
        "tree": workspace.tree,
        "unexported": own,
        "profile": staged and staged.manifest.profile,
        "stock": stock,
        "stage": staged and staged.path,
        "server": staged and staged.server,
        "built_without": staged.manifest.without if staged else [],
        "up_to_date": up_to_date,
        "gate": gate.state,
        "gate_reason": gate.reason,
        "serving": _serving(project),
        "rebase_in_progress": stopped is not None,
        "unfinished_change": unfinished,
        "pull_conflicts": pull.conflicts if pull else [],
        "next": next((step for due, step in steps if due), None) or (staged and _to_prove(project, staged, gate)),
    }


def _to_export(tree: WorkTree) -> str:
    """`export` takes only commits, and only from our branch."""
    contents, git = tree.contents(), for_shell(["git", "-C", tree.path])
    if tree.unfinished:
        return f"{git} status"  # which says how to finish or abort that git command
    if contents.branch != BRANCH:
        return f"{git} switch {BRANCH}"
    return f"{git} add --all; {git} commit; " * bool(contents.edited) + typed("export")


def _to_prove(project: Project, staged: stage.Stage, gate: Standing) -> str:
    """What leads from a finished build to production."""
    if not staged.server.exists():
        return typed("build", profile=staged.manifest.profile)
    # Commands take the latest stage, unless they are told otherwise.
    flags: dict[str, object] = {"candidate": None if staged == stage.current(project.workspace) else staged.path.name}
    binary, entry = binary_fingerprint(staged.server), project.config.measure.from_swap
    if entry:
        with suppress(Failure):  # the command that needs the entry says what is wrong with it
            known = flags_of(staged.server, binary)
            setup, configured = (resolve_setup(project, SetupChoice(from_swap=e), known) for e in (entry, None))
            if (setup.model, setup.identities()) != (configured.model, configured.identities()):
                flags["from_swap"], gate = entry, gate_standing(project, binary, setup)  # `promote` takes no others
            if not gate.blocks and (step := _after_benchmark(project, setup, binary, flags)):
                return step
    elif not gate.blocks and any(run.finished and run.subject.binary == binary for run in all_runs(project, "bench")):
        return _NEXT_WEEK
    if gate.state == "fail":
        return typed("report", str(gate.run))
    return typed("bench" if gate.state in ("pass", "inconclusive") else "gate", **flags)


def _after_benchmark(project: Project, setup: Setup, binary: str, flags: dict[str, object]) -> str | None:
    from llama_suffix.deploy.evidence import latest_benchmark, more_launches, production_now  # slow to load

    bench, (served, _) = latest_benchmark(project, setup, binary), production_now(setup)
    if not (bench and (verdict := bench.result.verdict)):
        return _NEXT_WEEK if served == binary else None
    rivals = [arm.binary for arm in bench.result.arms.values() if arm.role in ("official", "fork")]
    if not bench.is_against(setup):
        return _NEXT_WEEK if served in rivals else typed("bench", **flags)
    if verdict.winner == "production":
        return _NEXT_WEEK
    if bench.result.other_devices:
        return typed("report", bench.run.name)
    if verdict.winner:
        return typed("promote", **flags, official=verdict.winner == "official")
    return more_launches(bench)


def _tested(project: Project, *, is_older: bool) -> str | None:
    if not (commit := tested.newer_than(project.pin)):
        return None
    first = f"`{PROGRAM} upgrade` and then " if is_older else ""
    return f"{commit[:SHORT_COMMIT]} is newer than the pin. To move there, run {first}`{PROGRAM} rebase --onto tested`."


def _gate(project: Project, server: Path) -> Standing:
    """For the configured set-up, if there is one that can be read."""
    binary, measure = binary_fingerprint(server), project.config.measure
    of_any = gate_standing(project, binary, None)
    if of_any.run and (measure.from_swap or measure.setup or measure.model):
        with suppress(Failure):
            return gate_standing(project, binary, resolve_setup(project, SetupChoice(), flags_of(server, binary)))
    return of_any


def _serving(project: Project) -> list[str]:
    """As llama-swap's config has it."""
    serving = {}
    with suppress(Failure):
        if name := project.config.measure.from_swap:
            entry = SwapConfig.of(project).entry(name)
            serving[entry.id] = f"{entry.id} runs {entry.command(filled=False).program}"
    for record in reversed(in_effect(project)):
        doubts = " without evidence" * record.evidence.gate_skipped + " and not checked" * (not record.finished)
        when = f"promoted on {record.started:%Y-%m-%d %H:%M} UTC{doubts}"
        serving[record.id] = f"{record.id} runs {record.binary} ({record.folder.name}, {when})"
    return list(serving.values())


def _is_up_to_date(project: Project, profile: str | None) -> bool:
    tree = WorkTree(project.workspace.tree)
    if not ((applied := tree.applied()) and applied.complete and applied.source.satisfies(project.pin, None)):
        return False
    plan = BuildPlan(Toolchain(project, load_profile(project, profile)), applied, tree.contents(), use_cards=False)
    return (plan.unexported or applied.inputs_hash == inputs_hash(project)) and plan.finished_stage() is not None
