"""Visual Studio and its Build Tools."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llama_suffix.core import process
from llama_suffix.core.errors import Failure
from llama_suffix.host import vendor_scripts

_CPP_TOOLS = "Microsoft.VisualStudio.Component.VC.Tools.x86.x64"
_WORKLOAD = "--add Microsoft.VisualStudio.Workload.VCTools --includeRecommended"
_YEARS = {16: 2019, 17: 2022, 18: 2026}

INSTALL = f'winget install --exact --id Microsoft.VisualStudio.BuildTools --override "--passive --wait {_WORKLOAD}"'
_MODIFY = 'Open the Visual Studio Installer, choose Modify, and add "Desktop development with C++".'


@dataclass(frozen=True)
class VisualStudio:
    name: str
    version: tuple[int, ...]
    folder: Path
    prerelease: bool = False

    @property
    def script(self) -> Path:
        return self.folder / "VC" / "Auxiliary" / "Build" / "vcvars64.bat"

    @property
    def hints(self) -> dict[str, str]:
        """Intel's scripts look only in the default folders of the full editions that they know, unless told."""
        years = {2022, _YEARS.get(self.version[0], 2022)}
        return {f"VS{year}INSTALLDIR": str(self.folder) for year in years}

    @property
    def title(self) -> str:
        return f"{self.name} {'.'.join(map(str, self.version[:3]))}"

    def __str__(self) -> str:
        return f"{self.title} in {self.folder}"


def find(chosen: Path | None = None) -> VisualStudio:
    """The installation in the folder `chosen`, else the newest with the C++ tools, a release before a preview."""
    found = _ask_vswhere("-requires", _CPP_TOOLS)
    if not found:
        if others := _ask_vswhere():
            raise Failure(f"{others[0]} has no C++ tools.", _MODIFY)
        raise Failure("Neither Visual Studio nor its Build Tools are installed.", INSTALL)
    wanted = [each for each in found if chosen is None or each.folder.resolve() == chosen]
    if not wanted:
        raise Failure(
            f"windows.visual_studio names {chosen}, but the C++ tools are in: {'; '.join(map(str, found))}.",
            "Name one of those folders, or remove the setting.",
        )
    return max(wanted, key=lambda each: (not each.prerelease, each.version))


def capture(studio: VisualStudio | None, then: Sequence[Path]) -> vendor_scripts.Captured:
    """The environment after Visual Studio's script, on a system that has one, and the scripts `then`."""
    if studio is None:
        return vendor_scripts.capture(then, os.environ)
    captured = vendor_scripts.capture([studio.script, *then], os.environ | studio.hints)
    if "VCTOOLSINSTALLDIR" not in captured.env:
        raise Failure(f"{studio.script} did not set up the compiler:\n{process.tail(captured.output)}", _MODIFY)
    if not process.find_program("rc", captured.env):
        raise Failure(f"{studio} has no Windows SDK (rc.exe is missing).", f"{_MODIFY} Keep its Windows SDK ticked.")
    return captured


def _ask_vswhere(*filters: str) -> list[VisualStudio]:
    programs = Path(os.environ.get("PROGRAMFILES(X86)", r"C:\Program Files (x86)"))
    vswhere = programs / "Microsoft Visual Studio" / "Installer" / "vswhere.exe"
    if not vswhere.exists():
        return []
    # Without `-products *` it leaves out the Build Tools.
    query = ["-products", "*", "-prerelease", *filters, "-format", "json", "-utf8"]
    return parse_vswhere(process.run([vswhere, *query], timeout=60, encoding="utf-8-sig").stdout)


def parse_vswhere(text: str) -> list[VisualStudio]:
    return [
        VisualStudio(
            each.get("displayName", "Visual Studio"),
            tuple(map(int, each["installationVersion"].split("."))),
            Path(each["installationPath"]),
            each.get("isPrerelease", False),
        )
        for each in json.loads(text)
    ]
