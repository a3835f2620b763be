"""What a build is made from, gathered without starting a compiler, because `status` needs it quickly too."""

from dataclasses import dataclass, replace
from pathlib import Path

from llama_suffix.build.stage import Manifest
from llama_suffix.core import fingerprints
from llama_suffix.core.project import Project, Workspace
from llama_suffix.core.settings import GraftSettings, Pin, SourceKind
from llama_suffix.series.worktree import Applied, Contents, WorkTree
from llama_suffix.toolchain import build_tools
from llama_suffix.toolchain.profile import Profile

CHECKER_SOURCES = [Path(__file__).parent / name for name in ("batch-check.cmake", "batch-check.cpp")]


@dataclass(frozen=True, kw_only=True)
class BuildRequest:
    profile: str | None = None
    source: SourceKind | None = None
    jobs: int | None = None
    targets: tuple[str, ...] | None = None  # in place of build.targets
    recheck: bool = False  # look again for the web UI and HTTPS
    stock: str | None = None  # in place of graft.stock, as an absolute path
    without: tuple[str, ...] = ()  # carried items to switch off
    use_cards: bool = True
    yes: bool = False  # consent to taking the cards from llama-swap

    def programs(self, project: Project) -> list[str]:
        named = project.config.build.targets if self.targets is None else self.targets
        return list(dict.fromkeys(["llama-server", *(name.removesuffix(".exe") for name in named)]))

    def is_met_by(self, manifest: Manifest, project: Project) -> bool:
        awaits_cards = self.use_cards and manifest.smoke.get("cards_skipped")
        return not (self.recheck or awaits_cards) and set(self.programs(project)) <= set(manifest.programs)

    def applied_to(self, project: Project) -> Project:
        config = project.config.model_copy(update={"graft": GraftSettings(stock=self.stock)})
        return replace(project, config=config) if self.stock else project


@dataclass(frozen=True)
class BuildPlan:
    project: Project
    workspace: Workspace
    pin: Pin
    profile: Profile
    applied: Applied
    contents: Contents

    @property
    def patched(self) -> bool:
        return self.contents.head != self.applied.source.base or bool(self.contents.edited)

    @property
    def unexported(self) -> bool:
        return self.contents.head != self.applied.tip or bool(self.contents.edited)

    def sources_in(self, folder: str) -> tuple[str, bool]:
        """A fingerprint that does not depend on how they are split into patches, and whether they differ from stock."""
        repo, commits = WorkTree(self.workspace.tree).repo, (self.contents.head, self.applied.source.base)
        ours, stocks = (repo.attempt("rev-parse", f"{commit}:{folder}") for commit in commits)
        edits = sorted(edit for edit in self.contents.edited.items() if edit[0].startswith(f"{folder}/"))
        return fingerprints.of_values(ours, edits), bool(edits) or ours != stocks

    @property
    def ggml_changes(self) -> str:
        """Empty if ggml/ is upstream's."""
        sources, is_changed = self.sources_in("ggml")
        return sources if is_changed else ""

    @property
    def inputs(self) -> str:
        build = self.project.config.build
        own_ui = (
            fingerprints.of_stamps(self.project.path(build.web_ui)) if isinstance(build.web_ui, str) else build.web_ui
        )
        checker = [fingerprints.of_file(path) for path in CHECKER_SOURCES]
        settings = build.cmake, build.https, own_ui, checker
        toolchain = build_tools.fingerprint(self.project, self.profile)
        stock = self._stock_files if self.profile.graft else None
        return fingerprints.of_values(
            self.contents.fingerprint, self.applied.tip, self.pin.commit, self.profile, settings, toolchain, stock
        )

    @property
    def _stock_files(self) -> list[object]:
        """Only stock's libraries count, since a folder in production also holds logs that grow."""
        if not (named := self.project.config.graft.stock):
            return []
        stock = self.project.path(named)
        folder = stock.parent if stock.stem.lower() == "llama-server" else stock
        found = [path for depth in ("", "*/", "*/*/") for path in folder.glob(f"{depth}*ggml*")]
        return [str(stock), *map(fingerprints.stamp, sorted(found) if folder.is_dir() else [stock])]
