"""The servers under test, and where each came from."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from llama_suffix.build import stage as stages
from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.core.project import Project
from llama_suffix.core.reading import validate
from llama_suffix.core.settings import Pin
from llama_suffix.llama.server_files import SERVER, SERVER_NAMES, binary_fingerprint, server_folder
from llama_suffix.setups.resolution import Setup
from llama_suffix.upstream import releases

_KNOWN_PINS = {
    "b10488": {
        "commit": "9d77fa17254e1dee4b9e92504c91611a60b1359f",
        "archive_sha256": "757fcd08c4f7a4528cf506324e2f0120024f98eb3eeee4463fef7457fd30b1d3",
    }
}


@dataclass(frozen=True)
class TestedServer:
    path: Path
    source: str  # staged, user, llama-swap, release or built
    description: str  # holds no path, since reports get shared
    fingerprint: str
    profile: str | None = None
    series_hash: str | None = None

    @classmethod
    def at(cls, place: Path, source: str, description: str) -> "TestedServer":
        """`place` is a server, a folder that holds one, or a release archive."""
        if not place.exists():
            raise Failure(f"{place} does not exist.", "Name a llama-server, its folder, or a release archive.")
        if place.name.endswith((".zip", ".tar.gz")):
            place = releases.unpacked(place)
        if place.is_dir():
            folder = server_folder(place)
            place = next(folder / name for name in SERVER_NAMES if (folder / name).is_file())
        return cls(place.resolve(), source, description, binary_fingerprint(place.resolve()))


def candidate(project: Project, named: str | None) -> TestedServer:
    if named:
        given = TestedServer.at(Path(named).expanduser(), "user", "a binary named by the user")
        if given.path.name != SERVER or not given.path.with_name(stages.MANIFEST).exists():
            return given
        return _staged(stages.Stage.at(given.path.parent))
    if stage := stages.current(project.workspace):
        return _staged(stage)
    raise Failure("Nothing has been built yet.", f"Run `{PROGRAM} build`, or name a server with --candidate.")


def _staged(stage: stages.Stage) -> TestedServer:
    manifest = stage.manifest
    edits = ", with edits that are not in it" if manifest.unexported else ""
    series = "with the patch series" if manifest.series_hash else "unpatched"
    description = f"{manifest.tag} {series}{edits}, profile {manifest.profile}"
    series_hash = None if manifest.unexported else manifest.series_hash
    return TestedServer(
        stage.server, "staged", description, binary_fingerprint(stage.server), manifest.profile, series_hash
    )


def baseline(project: Project, named: str | None, setup: Setup, ours: TestedServer) -> TestedServer:
    """The user's stock, else the official release, else the unpatched pin built like the candidate."""
    settings = project.config.gate
    if named or settings.baseline:
        place = Path(named).expanduser() if named else project.path(settings.baseline or "")
        return TestedServer.at(place, "user", "the user's stock binary")
    if (grafted_on := project.config.graft.stock) and project.config.upstream.tag == settings.baseline_tag:
        return TestedServer.at(project.path(grafted_on), "user", "the user's stock binary")
    if (serving := _production_binary(setup)) and not serving.path.is_relative_to(project.workspace.root):
        return serving
    tag, profile = settings.baseline_tag, ours.profile or project.config.build.profile
    if profile is None:
        raise Failure(
            "The candidate is not a stage, so its matching stock build is unknown.",
            "Name the stock build with --baseline.",
        )
    if settings.download and (asset := releases.asset_name(tag, profile)):
        try:
            return TestedServer.at(releases.downloaded(tag, asset), "release", f"the official release {asset}")
        except Failure as failure:
            console.warn(f"{failure.cause} Using the unpatched {tag}, built here, in its place.")
    from llama_suffix.build.pipeline import build_stock

    stock = build_stock(project, baseline_pin(project), profile)
    return TestedServer.at(stock.server, "built", f"unpatched {tag}, built with profile {profile}")


def baseline_pin(project: Project) -> Pin:
    settings, upstream = project.config.gate, project.config.upstream
    if settings.baseline_commit or settings.baseline_archive_sha256:
        proof = {"commit": settings.baseline_commit, "archive_sha256": settings.baseline_archive_sha256}
    elif settings.baseline_tag == upstream.tag:
        return upstream
    else:
        proof = {"commit": None, "archive_sha256": None} | _KNOWN_PINS.get(settings.baseline_tag, {})
    return validate(Pin, upstream.model_dump() | proof | {"tag": settings.baseline_tag}, "The baseline under [gate]")


def _production_binary(setup: Setup) -> TestedServer | None:
    program = setup.production_binary
    if not program:
        return None
    places = [setup.folder / program, setup.folder / f"{program}.exe", Path(shutil.which(program) or "")]
    found = next((place for place in places if place.is_file()), None)
    if found is None:
        raise Failure(f"The llama-swap entry runs {program}, which is not there.", "Name stock with --baseline.")
    return TestedServer.at(found, "llama-swap", "the binary of the llama-swap entry")
