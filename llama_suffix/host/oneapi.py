"""Intel's oneAPI, in its component layout (compiler/2026.0/) and its unified one (2026.0/)."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from llama_suffix.core import process
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.host import vendor_scripts

# In the order of their scripts: the compiler comes last, so that it leads every search path.
_COMPONENTS = ("tcm", "umf", "tbb", "dnnl", "mkl", "dpl", "ocloc", "compiler")
_WINDOWS = sys.platform == "win32"

CXX = "icx" if _WINDOWS else "icpx"
INSTALL = (
    "winget install --exact --id Intel.OneAPI.Toolkit"  # Intel.OneAPI.BaseToolkit stops at 2025.1
    if _WINDOWS
    else "Install Intel's oneAPI Toolkit, 2025.3 or newer."  # Deep Learning Essentials 2026 has no oneDNN
)
GRAFT_OFFER = f"\nOr, if your pin is a tag, build without oneAPI: `{PROGRAM} build --profile graft`."

Capture = Callable[[Sequence[Path]], vendor_scripts.Captured]


@dataclass(frozen=True)
class OneApi:
    """One version of the compiler, with the components that belong to it."""

    root: Path
    version: str
    windows: bool = _WINDOWS

    @property
    def components(self) -> dict[str, Path]:
        return {name: folder for name in _COMPONENTS if (folder := self._component(name))}

    @property
    def prefixes(self) -> list[Path]:
        """The folders that have a bin, a lib and an include, the compiler's first."""
        unified = self.root / self.version
        return [*([unified] if unified.is_dir() else []), *reversed(self.components.values())]

    @property
    def compiler(self) -> Path:
        name = "bin/icx.exe" if self.windows else "bin/icpx"
        unified = self.root / self.version / name
        return unified if unified.exists() else self.root / "compiler" / self.version / name

    @property
    def routes(self) -> list[list[Path]]:
        """Ways to set it up, the components' own scripts first: the unified script only dispatches to them.

        setvars is not among them: it takes each component's latest version, whichever was chosen.
        """
        suffix = ".bat" if self.windows else ".sh"
        unified = [self.root / self.version / f"oneapi-vars{suffix}"]
        each_component = [folder / "env" / f"vars{suffix}" for folder in self.components.values()]
        present = ([script for script in route if script.exists()] for route in (each_component, unified))
        return [route for route in present if route]

    def environment(self, capture: Capture) -> dict[str, str]:
        output = "It has no set-up script."
        for route in self.routes:
            captured = capture(route)
            if "CMPLR_ROOT" in captured.env:
                return {"ONEAPI_ROOT": str(self.root)} | captured.env  # the components' scripts set none
            output = captured.output
        raise Failure(
            f"The scripts of {self} did not set up its compiler:\n{process.tail(output)}",
            "Repair it in Intel's installer, or choose another with sycl.oneapi_version.",
        )

    def _component(self, name: str) -> Path | None:
        """The compiler's own version if there is one, else its year's, else the newest, as for TBB and UMF."""
        ours = _numbers(self.version)

        def closeness(folder: Path) -> tuple[bool, bool, tuple[int, ...]]:
            theirs = _numbers(folder.name)
            return theirs == ours, theirs[:1] == ours[:1], theirs

        # An uninstalled version may leave an empty folder.
        return max((each for each in self.root.glob(f"{name}/*") if any(each.glob("*/*"))), key=closeness, default=None)

    def among_its_versions(self) -> str:
        others = ", ".join(each.version for each in installed([self.root]) if each != self)
        return f"{self} (also there: {others})" if others else str(self)

    def __str__(self) -> str:
        return f"oneAPI {self.version} in {self.root}"


def find(root: Path | None, version: str | None) -> OneApi | None:
    """The installation that the settings choose; None where the compiler is on PATH without one, as with conda."""
    if found := installed([root] if root else _roots()):
        return choose(
            found, version or next((each.version for each in found if root == each.root / each.version), None)
        )
    if root:
        fix = "Name the folder that holds oneAPI's `compiler` folder, or remove the setting."
        raise Failure(f"sycl.oneapi_root is {root}, which has no {CXX}.", fix + GRAFT_OFFER)
    if not process.find_program(CXX):
        places = ", ".join(map(str, _roots()))
        raise Failure(f"oneAPI's compiler {CXX} is not in {places} or on PATH.", INSTALL + GRAFT_OFFER)
    return None


def _roots() -> list[Path]:
    named = os.environ.get("ONEAPI_ROOT", "").strip('"')
    if _WINDOWS:
        usual = [Path(os.environ.get("PROGRAMFILES(X86)", r"C:\Program Files (x86)"), "Intel", "oneAPI")]
    else:
        usual = [Path("/opt/intel/oneapi"), Path.home() / "intel" / "oneapi"]
    return [*([Path(named)] if named else []), *usual]


def installed(candidates: Iterable[Path], *, windows: bool = _WINDOWS) -> list[OneApi]:
    """The versions with a C++ compiler under the first root that has any, newest first."""
    for root in candidates:
        # The unified layout's script points ONEAPI_ROOT at one version's folder.
        if _numbers(root.name) and any(root.glob("oneapi-vars.*")):
            root = root.parent
        names = {folder.name for pattern in ("*", "compiler/*") for folder in root.glob(pattern)}
        versions = sorted(filter(_numbers, names), key=_numbers, reverse=True) or ["latest"]
        if found := [each for version in versions if (each := OneApi(root, version, windows)).compiler.exists()]:
            return found
    return []


def choose(found: Sequence[OneApi], version: str | None) -> OneApi:
    chosen = next((each for each in found if version is None or same_version(each.version, version)), None)
    if chosen is None:
        raise Failure(
            f"sycl.oneapi_version is {version}, but {found[0].root} has {', '.join(each.version for each in found)}.",
            "Name one of those, or remove the setting to use the newest.",
        )
    return chosen


def same_version(one: str, other: str) -> bool:
    """2025.3.3 is installed in a folder named 2025.3."""
    pairs = list(zip(_numbers(one), _numbers(other), strict=False))
    return bool(pairs) and all(left == right for left, right in pairs)


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split("."))) if re.fullmatch(r"\d+(\.\d+)*", version) else ()
