"""The web UI that the server embeds: the user's copy, the official one, or one built from the tree with npm."""

import os
import re
import shutil
from pathlib import Path

from llama_suffix.build.plan import BuildPlan
from llama_suffix.build.stage import Extra
from llama_suffix.core import console, fingerprints, process
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import appearing, remove, scratch_folder, write_atomic
from llama_suffix.core.listings import made_once
from llama_suffix.core.project import cache_dir
from llama_suffix.series.worktree import WorkTree
from llama_suffix.upstream import releases

_NPM_SECONDS = 1800


def provide(plan: BuildPlan, build_folder: Path) -> Extra:
    """Put the UI where upstream's build keeps one that it has downloaded, and from where it embeds it."""
    destination = build_folder / _layout(plan)[1] / "dist"
    if plan.project.config.build.web_ui is False:
        remove(destination)
        return Extra(present=False, detail="It is turned off by build.web_ui.")
    try:
        files, origin = _obtain(plan)
    except _NotToBeHad as failure:
        remove(destination)
        return Extra(present=False, detail=failure.cause, fix=failure.next_step)
    stamp = destination.with_name("dist.source")
    wanted = fingerprints.of_stamps(files)
    if not (destination.exists() and stamp.exists() and stamp.read_text() == wanted):
        remove(destination)
        with appearing(destination) as draft:
            shutil.copytree(files, draft)
        write_atomic(stamp, wanted)
    return Extra(present=True, detail=origin)


def as_served(provided: Extra, *, served: bool) -> Extra:
    """What the server did in the smoke test is what counts."""
    if served == provided.present:
        return provided
    if served:
        return Extra(present=True, detail="llama.cpp's own build provided it.")
    fix = "Set LLAMA_USE_PREBUILT_UI = true under [build.cmake], so that llama.cpp downloads it."
    return Extra(present=False, detail="This version of llama.cpp did not embed the files that it was given.", fix=fix)


class _NotToBeHad(Failure):
    """The build goes on without the UI."""


def _layout(plan: BuildPlan) -> tuple[str, str]:
    """The folder of all the UI's sources, and that of its npm project. The chat app uses libraries beside it."""
    return ("ui", "ui/apps/chat") if (plan.workspace.tree / "ui/apps/chat").is_dir() else ("tools/ui", "tools/ui")


def _obtain(plan: BuildPlan) -> tuple[Path, str]:
    if isinstance(named := plan.project.config.build.web_ui, str):
        path = plan.project.path(named)
        return _page_folder(releases.unpacked(path) if path.is_file() else path), "It is the one in build.web_ui."
    tag, repo = plan.pin.name, WorkTree(plan.workspace.tree).repo
    asset = f"llama-{tag}-ui.tar.gz"
    sources, _ = _layout(plan)
    edits = sorted(edit for edit in plan.contents.edited.items() if edit[0].startswith(f"{sources}/"))
    ours, stocks = (repo.attempt("rev-parse", f"{commit}:{sources}") for commit in ("HEAD", plan.applied.source.base))
    built = cache_dir() / "web-ui" / f"{tag}-{fingerprints.of_values(ours, edits)[:16]}"
    reasons = ["The series changes its sources, so the official one does not fit."]
    if not plan.pin.tag:
        reasons = ["The pin has no tag, so there is no official one."]
    elif ours == stocks and not edits and (releases.cache_folder(tag, asset).exists() or not built.exists()):
        try:
            return _page_folder(releases.downloaded(tag, asset)), f"It is the official {asset}."
        except Failure as failure:
            reasons = [failure.cause]
    try:
        made_once(built, "the web UI", lambda draft: _build_with_npm(plan, draft))
    except Failure as failure:
        raise _NotToBeHad(
            " ".join([*reasons, failure.cause]),
            f"Install a current Node.js, or download llama-{plan.pin.release or 'TAG'}-ui.tar.gz "
            "from llama.cpp's releases and name it as build.web_ui.",
        ) from None
    return built, "It was built with npm from the source tree."


def _page_folder(root: Path) -> Path:
    """The official archive has one top folder."""
    for pattern in ("index.html", "*/index.html"):
        if page := next(root.glob(pattern), None):
            return page.parent
    raise Failure(f"{root} holds no web UI: it has no index.html.", "Correct or remove the setting build.web_ui.")


def _build_with_npm(plan: BuildPlan, draft: Path) -> None:
    if not (npm := process.find_program("npm")):
        raise Failure("npm is not installed.")
    console.note("Building the web UI with npm, which is done once for each pin ...")
    with scratch_folder() as scratch:
        top, app = _layout(plan)
        shutil.copytree(plan.workspace.tree / top, scratch / top, ignore=shutil.ignore_patterns("node_modules"))
        sources = scratch / app
        names = {"LLAMA_UI_VERSION": plan.pin.name, "LLAMA_BUILD_NUMBER": str(plan.pin.number)}
        env = os.environ | names | {"LLAMA_UI_OUT_DIR": str(sources / "dist")}
        log = plan.workspace.logs / "build-web-ui.log"
        for step in (("ci", "--no-audit", "--no-fund", "--fetch-retries=0"), ("run", "build")):
            done = process.run([npm, *step], cwd=sources, env=env, timeout=_NPM_SECONDS, check=False, guarded=True)
            write_atomic(log, console.without_credentials(done.stdout + done.stderr))
            if done.returncode and (needed := re.search(r'Required: .*"node":"([^"]+)"', done.stderr)):
                raise Failure(f"Building it needs Node.js {needed[1]}, and the installed one does not fit.")
            if done.returncode:
                raise Failure(f"`npm {step[0]}` failed, and {log.name} in the work folder's logs says why.")
        shutil.copytree(_page_folder(sources / "dist"), draft)
