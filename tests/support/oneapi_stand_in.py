"""Folders shaped like Visual Studio and oneAPI, whose scripts have the real ones' known habits."""

# It finds no Visual Studio by itself, and keeps a CMPLR_ROOT that is already set.
_COMPILER_BAT = r"""
if defined VSCMD_VER goto ready
echo WARNING: Visual Studio was not found in a standard install location
exit /b 1
:ready
if not defined CMPLR_ROOT set "CMPLR_ROOT=%HERE%"
set "PATH=%CMPLR_ROOT%\bin;%PATH%"
"""
# It needs VS2022INSTALLDIR, and calls its parts by a bare name, which Wine would allow even when told not to.
_UNIFIED_BAT = r"""
if not defined VS2022INSTALLDIR exit /b 1
if defined SETVARS_COMPLETED exit /b 3
set "ONEAPI_ROOT=%HERE%"
set "PATH=%HERE%\bin;%PATH%"
if defined NoDefaultCurrentDirectoryInExePath exit /b 0
set "CMPLR_ROOT=%HERE%"
"""
_VCVARS_BAT = r"""
set "VSCMD_VER=17.14.0"
set "VCToolsVersion=14.44.35207"
set "VCToolsInstallDir=%HERE%\"
set "INCLUDE=%HERE%\include;%INCLUDE%"
set "PATH=%HERE%;%PATH%"
"""
ROOT_VARIABLES = {"mkl": "MKLROOT", "dnnl": "DNNLROOT", "tbb": "TBBROOT", "umf": "UMF_ROOT", "compiler": "CMPLR_ROOT"}


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="\r\n" if path.suffix == ".bat" else "\n")
    path.chmod(0o755)
    return path


def _batch(path, home, body):
    return write(path, f'@echo off\nfor %%F in ("%~dp0{home}") do set "HERE=%%~fF"\n{body}\n')


def visual_studio(folder):
    tools = folder / "VC" / "Auxiliary" / "Build"
    write(tools / "cl.bat", "@echo Microsoft (R) C/C++ Optimizing Compiler Version 19.44.35207 for x64 1>&2\n@exit 2\n")
    write(tools / "rc.bat")
    return _batch(tools / "vcvars64.bat", ".", _VCVARS_BAT)


def component(root, name, version, *, windows):
    folder, variable = root / name / version, ROOT_VARIABLES[name]
    if windows:
        body = _COMPILER_BAT if name == "compiler" else f'set "{variable}=%HERE%"\nset "PATH=%HERE%\\bin;%PATH%"'
        _batch(folder / "env" / "vars.bat", "..", body)
    else:
        here = '"$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"'
        write(folder / "env" / "vars.sh", f'export {variable}={here}\nexport PATH="${variable}/bin:$PATH"\n')
    if name == "compiler":
        _compiler(folder, version, windows)
    return folder


def unified(root, version, *, windows):
    folder = root / version
    if windows:
        _batch(folder / "oneapi-vars.bat", ".", _UNIFIED_BAT)
    else:
        write(folder / "oneapi-vars.sh", 'export CMPLR_ROOT="$(dirname "${BASH_SOURCE[0]}")"\n')
    _compiler(folder, version, windows)
    return folder


def _compiler(folder, version, windows):
    for name in ["icx.exe"] if windows else ["icx", "icpx"]:
        write(folder / "bin" / name, f"#!/bin/sh\necho 'Intel(R) oneAPI DPC++/C++ Compiler {version}.0'\n")
