"""What a build is made from, gathered without starting a compiler, because `status` needs it quickly too."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from llama_suffix.build import stage
from llama_suffix.core import fingerprints
from llama_suffix.core.project import Project
from llama_suffix.series.worktree import Applied, Contents, WorkTree
from llama_suffix.toolchain.build_tools import Toolchain


def with_flags(project: Project, **sections: Mapping[str, object]) -> Project:
    """The project with flags in the place of settings. A flag that was not given is None."""
    given = {name: {key: flag for key, flag in flags.items() if flag is not None} for name, flags in sections.items()}
    changed = {name: getattr(project.config, name).model_copy(update=flags) for name, flags in given.items()}
    return replace(project, config=project.config.model_copy(update=changed))


@dataclass(frozen=True)
class BuildPlan:
    tools: Toolchain
    applied: Applied
    contents: Contents
    recheck: bool = False  # look again for the web UI and HTTPS
    use_cards: bool = True
    yes: bool = False  # consent to taking the cards from llama-swap

    @property
    def project(self) -> Project:
        return self.tools.project

    @property
    def programs(self) -> list[str]:
        named = (name.removesuffix(".exe") for name in self.project.config.build.targets)
        return list(dict.fromkeys(["llama-server", *named]))

    @property
    def unexported(self) -> bool:
        return self.contents.head != self.applied.tip or bool(self.contents.edited)

    def sources_in(self, folder: str) -> tuple[str, bool]:
        """A fingerprint that does not depend on how they are split into patches, and whether they differ from stock."""
        repo, commits = WorkTree(self.project.workspace.tree).repo, (self.contents.head, self.applied.source.base)
        ours, stocks = (repo.attempt("rev-parse", f"{commit}:{folder}") for commit in commits)
        edits = sorted(edit for edit in self.contents.edited.items() if edit[0].startswith(f"{folder}/"))
        return fingerprints.of_values(ours, edits), bool(edits) or ours != stocks

    @property
    def ggml_changes(self) -> str:
        """Empty if ggml/ is upstream's."""
        sources, is_changed = self.sources_in("ggml")
        return sources if is_changed else ""

    def finished_stage(self) -> stage.Stage | None:
        """The stage that is already there, if this build would add nothing to it."""
        found = stage.built_from(self.project.workspace, self.tools.profile.name, self.inputs)
        if not found or self.recheck or (self.use_cards and found.manifest.smoke.get("cards_skipped")):
            return None
        return found if set(self.programs) <= set(found.manifest.programs) else None

    @cached_property  # so that a file which is edited during the compile outdates the stage
    def inputs(self) -> str:
        build = self.project.config.build
        ui = fingerprints.of_stamps(self.project.path(build.web_ui)) if isinstance(build.web_ui, str) else build.web_ui
        sources = self.contents.fingerprint, self.applied.tip, self.project.pin.commit, self._stock_files
        settings = build.cmake, build.https, ui, self.tools.profile, self.tools.fingerprint
        checker = [fingerprints.of_file(path) for path in sorted(Path(__file__).parent.glob("batch-check.*"))]
        return fingerprints.of_values(sources, settings, checker)

    @property
    def _stock_files(self) -> list[object]:
        """Only stock's libraries count, since a folder in production also holds logs that grow."""
        if not (self.tools.profile.graft and (named := self.project.config.graft.stock)):
            return []
        stock = self.project.path(named)
        folder = stock.parent if stock.stem.lower() == "llama-server" else stock
        found = [path for depth in ("", "*/", "*/*/") for path in folder.glob(f"{depth}*ggml*")]
        return [str(stock), *map(fingerprints.stamp, sorted(found) if folder.is_dir() else [stock])]
