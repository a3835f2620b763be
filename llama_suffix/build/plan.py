"""What a build is made from, gathered without starting a compiler: every build, and `status`, asks."""

from dataclasses import dataclass

from llama_suffix.core import fingerprints
from llama_suffix.core.project import Project, Workspace
from llama_suffix.core.settings import Pin
from llama_suffix.series.worktree import Applied, Contents
from llama_suffix.toolchain import build_tools
from llama_suffix.toolchain.profile import Profile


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

    @property
    def inputs(self) -> str:
        settings = self.project.config.build.cmake
        toolchain = build_tools.fingerprint(self.project, self.profile)
        stock = self._stock_files if self.profile.graft else None
        return fingerprints.of_values(
            self.contents.fingerprint, self.applied.tip, self.pin.commit, self.profile, settings, toolchain, stock
        )

    @property
    def _stock_files(self) -> list[object]:
        """Only its libraries: a folder in production also holds logs that grow."""
        if not (named := self.project.config.graft.stock):
            return []
        stock = self.project.path(named)
        folder = stock.parent if stock.stem.lower() == "llama-server" else stock
        found = [path for depth in ("", "*/", "*/*/") for path in folder.glob(f"{depth}*ggml*")]
        return [str(stock), *map(fingerprints.stamp, sorted(found) if folder.is_dir() else [stock])]
