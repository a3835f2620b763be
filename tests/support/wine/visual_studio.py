"""Makes an unpacked MSVC look like installed Build Tools, since their installer does not run under Wine."""

import json
import shutil

from support.wine.parts import stand_in, windows_path

_STUDIO = r"C:\Program Files (x86)\Microsoft Visual Studio\2022\BuildTools"
_INSTALLER = r"C:\Program Files (x86)\Microsoft Visual Studio\Installer"
_REDISTRIBUTABLES = ("msvcp140*.dll", "vcruntime140*.dll", "vcomp140.dll")

_VCVARS = r"""@echo off
set "VCToolsInstallDir={tools}\"
set "VCToolsVersion={tools_version}"
set "VCToolsRedistDir={studio}\VC\Redist\"
set "INCLUDE={tools}\include;{kit}\Include\{sdk}\ucrt;{kit}\Include\{sdk}\shared;{kit}\Include\{sdk}\um"
set "LIB={tools}\lib\x64;{kit}\Lib\{sdk}\ucrt\x64;{kit}\Lib\{sdk}\um\x64"
set "PATH={tools}\bin\Hostx64\x64;{kit}\bin\{sdk}\x64;%PATH%"
"""


def install(machine, unpacked):
    """Returns the variables with which the tool finds it. `unpacked` holds the folders VC and Windows Kits."""
    tools = max(unpacked.glob("VC/Tools/MSVC/*"))
    kit = unpacked / "Windows Kits" / "10"
    studio = machine.path(_STUDIO)
    script = studio / "VC/Auxiliary/Build/vcvars64.bat"
    redistributables = studio / "VC/Redist/x64/Microsoft.VC143.CRT"
    for folder in (script.parent, redistributables, machine.path(_INSTALLER)):
        folder.mkdir(parents=True, exist_ok=True)

    places = {"studio": _STUDIO, "tools": windows_path(tools), "kit": windows_path(kit)}
    text = _VCVARS.format(**places, tools_version=tools.name, sdk=max(kit.glob("Include/*")).name)
    script.write_text(text, newline="\r\n")
    for pattern in _REDISTRIBUTABLES:
        for library in machine.bare_python.parent.glob(pattern):
            shutil.copy2(library, redistributables)
    shutil.copy(stand_in("vswhere.exe"), machine.path(_INSTALLER))
    answer = {"displayName": "Unpacked Build Tools", "installationVersion": "17.0", "installationPath": _STUDIO}
    return {"VSWHERE_ANSWER": json.dumps([answer])}
