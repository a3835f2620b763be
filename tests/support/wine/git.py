"""A native git.exe, compiled from the distribution's source package: no package manager of Linux offers one."""

import os
import re
import shutil
from pathlib import Path

from support.tools import tool
from support.wine.parts import mingw, part, run, stand_in

_MAKE = (
    *("uname_S=MINGW", "uname_M=x86_64", "uname_R=2.0", "MSYSTEM=MINGW64"),
    *("NO_CURL=1", "NO_OPENSSL=1", "NO_EXPAT=1", "NO_GETTEXT=1", "NO_ICONV=1"),
    *("USE_LIBPCRE=", "USE_NED_ALLOCATOR=", "USE_GETTEXT_SCHEME=", "HAVE_LIBCHARSET_H="),
    *("CFLAGS=-O0", "LDFLAGS=-static"),
)
# Git spells these as Windows does, whose file names ignore case.
_MIXED_CASE_HEADERS = ("NTSecAPI.h", "Psapi.h", "tlHelp32.h")
# Most of the compile would go into reading windows.h, once for every file.
_PRECOMPILED_HEADER = """
git-compat-util.h.gch: ; $(CC) -o $@ $(ALL_CFLAGS) git-compat-util.h
USERS = $(filter-out compat/% sha1dc/%, $(LIB_OBJS) $(BUILTIN_OBJS))
$(USERS): git-compat-util.h.gch
$(USERS): private ALL_CFLAGS += -include git-compat-util.h
"""


def folders():
    """What PATH needs: git, and the shell through which it starts its helpers."""
    return [part("git", (_MAKE, _PRECOMPILED_HEADER), _build) / "bin", stand_in("sh.exe").parent]


def _build(folder):
    make = (tool("make"), f"-j{os.cpu_count()}", *_MAKE)
    tools = (f"CC={mingw('gcc-posix')}", f"AR={mingw('ar')}", f"RC={mingw('windres')} -O coff")
    scratch = folder / "scratch"
    source = _fetch_source(scratch)
    for name in _MIXED_CASE_HEADERS:
        (source / name).write_text(f"#include <{name.lower()}>\n")
    (source / "precompiled.mak").write_text(_PRECOMPILED_HEADER)
    run(*make, *tools, "-f", "Makefile", "-f", "precompiled.mak", "git.exe", cwd=source)
    (folder / "bin").mkdir()
    shutil.copy(source / "git.exe", folder / "bin")
    shutil.rmtree(scratch)


def _fetch_source(scratch):
    """Through the machine's own package sources, but with lists of our own, so that its apt stays as it is."""
    for name in ("sources", "lists/partial", "cache"):
        (scratch / name).mkdir(parents=True)
    for listing in (*Path("/etc/apt").glob("sources.list"), *Path("/etc/apt/sources.list.d").glob("*")):
        text = listing.read_text()
        if re.search(r"/(debian|ubuntu)\b", text):
            of_sources = re.sub(r"(?m)^(Types: )?deb(?=\s)", r"\1deb-src", text)
            (scratch / "sources" / listing.name).write_text(of_sources)
    places = {
        "Etc::SourceList": os.devnull,
        "Etc::SourceParts": scratch / "sources",
        "State::Lists": scratch / "lists",
        "Cache": scratch / "cache",
    }
    apt = (tool("apt-get"), "-qq", *(f"-oDir::{name}={path}" for name, path in places.items()))
    run(*apt, "update")
    run(*apt, "source", "--download-only", "git", cwd=scratch)
    run(tool("dpkg-source"), "--extract", *scratch.glob("git_*.dsc"), scratch / "git")
    return scratch / "git"
