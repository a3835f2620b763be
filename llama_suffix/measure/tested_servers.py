"""The servers under test, and where each came from."""

import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from llama_suffix.build import stage as stages
from llama_suffix.core import console
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.project import Project
from llama_suffix.core.settings import Pin
from llama_suffix.llama.flags import KnownFlags
from llama_suffix.llama.known_flags import flags_of
from llama_suffix.llama.server_files import SERVER, SERVER_NAMES, binary_fingerprint, server_folder
from llama_suffix.setups import Setup
from llama_suffix.upstream import releases, tested
from llama_suffix.upstream.source import known_proofs, pin_at

PREVIOUS, PRODUCTION, PIN = "previous", "production", "pin"


@dataclass(frozen=True)
class TestedServer:
    path: Path
    source: str  # staged, user, llama-swap, release or built
    description: str  # holds no path, since reports get shared
    fingerprint: str
    profile: str | None = None
    series_hash: str | None = None
    pin: str | None = None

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
        server = cls(place.resolve(), source, description, binary_fingerprint(place.resolve()))
        if server.path.name != SERVER or not (stage := stages.Stage.holding(server.path.parent)):
            return server
        manifest = stage.manifest  # which says what it is
        parts = [f"{manifest.pin_name} {'with the patch series' if manifest.series_hash else 'unpatched'}"]
        if count := len(manifest.carried):
            parts[0] += f" and {count} carried item{'s' * (count > 1)}"
        parts += [f"without {', '.join(manifest.without)}"] if manifest.without else []
        parts += ["with edits that are not in it"] if manifest.unexported else []
        description = ", ".join([*parts, f"profile {manifest.profile}"])
        series_hash = None if manifest.unexported else manifest.series_hash
        return replace(
            server, description=description, profile=manifest.profile, series_hash=series_hash, pin=manifest.pin_name
        )

    @property
    def release(self) -> str | None:
        return self.pin if self.source == "release" else None

    @cached_property
    def known_flags(self) -> KnownFlags:
        return flags_of(self.path, self.fingerprint)


def candidate(project: Project, named: str | None) -> TestedServer:
    if named:
        place = place_of(project, named, Path(named).expanduser())
    elif stage := stages.current(project.workspace):
        place = stage.server
    else:
        raise Failure("Nothing has been built yet.", f"Run `{PROGRAM} build`, or name a server with --candidate.")
    server = TestedServer.at(place, "user", "a binary named by the user")
    return replace(server, source="staged") if server.profile else server


def place_of(project: Project, named: str, as_path: Path) -> Path:
    """Where there is no such path, it may be the name of a stage, or the word for the one before the latest."""
    if as_path.exists():
        return as_path
    if named != PREVIOUS:
        return project.workspace.stages / named if stages.Stage.holding(project.workspace.stages / named) else as_path
    if stage := stages.previous(project.workspace):
        return stage.path
    raise Failure("There is no stage from before the latest one.", "Build both, or name a stage by its folder.")


def baseline_tag(project: Project) -> str | None:
    """Stock's tag, or None where stock is the pin, which has none. The tested commit counts as a tag."""
    settings = project.config.gate
    is_chosen = {"baseline_tag", "baseline_commit", "baseline_archive_sha256"} & settings.model_fields_set
    return settings.baseline_tag if project.pin.tag or tested.known(project.pin.commit) or is_chosen else None


def baseline(project: Project, named: str | None, setup: Setup, ours: TestedServer) -> TestedServer:
    """The user's choice, else the official release, else the unpatched source built like the candidate."""
    if chosen := named or project.config.gate.baseline:
        as_path = Path(named).expanduser() if named else project.path(chosen)
        if chosen == PIN and not as_path.exists():
            return stock_server(project, project.pin, ours)
        if chosen == PRODUCTION and not as_path.exists():
            if serving := production_binary(setup):
                return serving
            raise Failure("Production's binary is the one in a llama-swap entry.", "Name that entry with --from-swap.")
        return TestedServer.at(place_of(project, chosen, as_path), "user", "the user's stock binary")
    if (grafted_on := project.config.graft.stock) and project.pin.tag == baseline_tag(project):
        return TestedServer.at(project.path(grafted_on), "user", "the user's stock binary")
    if (serving := production_binary(setup)) and not serving.path.is_relative_to(project.workspace.root.resolve()):
        return serving
    return stock_server(project, baseline_pin(project), ours)


def stock_server(project: Project, pin: Pin, ours: TestedServer) -> TestedServer:
    tag, profile = pin.name, ours.profile or project.config.build.profile
    if profile is None:
        raise Failure(
            "The candidate is not a stage, so its matching stock build is unknown.",
            "Name the stock build with --baseline.",
        )
    if pin.tag and project.config.gate.download and (asset := releases.asset_name(tag, profile)):
        try:
            return released(tag, asset)
        except Failure as failure:
            console.warn(f"{failure.cause} Using the unpatched {tag}, built here, in its place.")
    from llama_suffix.build.pipeline import build_stock

    stock = build_stock(project, pin, profile)
    return TestedServer.at(stock.server, "built", f"unpatched {tag}, built with profile {profile}")


def released(tag: str, asset: str) -> TestedServer:
    server = TestedServer.at(releases.downloaded(tag, asset), "release", f"the official release {asset}")
    return replace(server, pin=tag)


def baseline_pin(project: Project) -> Pin:
    settings, tag = project.config.gate, project.config.gate.baseline_tag
    if settings.baseline_commit or settings.baseline_archive_sha256:
        return pin_at(project, tag, settings.baseline_commit, settings.baseline_archive_sha256)
    if baseline_tag(project) == project.pin.tag:
        return project.pin
    known = known_proofs(project, tag)
    return pin_at(project, tag, known.commit, known.archive_sha256)


def production_binary(setup: Setup) -> TestedServer | None:
    if not setup.production:
        return None
    program = setup.production.command.program
    places = [setup.folder / program, setup.folder / f"{program}.exe", Path(shutil.which(program) or "")]
    if not (found := next(filter(Path.is_file, places), None)):
        raise Failure(f"The llama-swap entry runs {program}, which is not there.", "Correct it, or swap.working_dir.")
    return TestedServer.at(found, "llama-swap", "the binary of the llama-swap entry")
