"""A miniature upstream in real git: llama.cpp's layout and anchors, small enough to compile in a second."""

import io
import os
import shutil
import subprocess
import tarfile
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from llama_suffix.core.project import BUNDLED, Project
from llama_suffix.series.apply import apply
from llama_suffix.stack.export import export, generate

NUMBERED = "".join(f"line {n}\n" for n in range(1, 41))
FILES = {
    "CMakeLists.txt": "cmake_minimum_required(VERSION 3.19)\nproject(mini CXX)\n"
    "add_subdirectory(common)\nadd_subdirectory(tests)\n",
    "common/CMakeLists.txt": "add_library(common STATIC\n    engine.cpp\n)\n",
    "common/common.h": "#pragma once\nenum types { COMMON_SPECULATIVE_TYPE_NONE };\nint step(int n_past);\n",
    "common/arg.cpp": "// flags\n",
    "common/engine.cpp": '#include "common.h"\n\n// drafters\n\nint step(int n) {\n    return n;\n}\n',
    "tests/CMakeLists.txt": "include_directories(../common)\n",
    "notes.txt": NUMBERED,
    "ggml/kernels.txt": NUMBERED.replace("line", "kernel"),
    "windows.bat": "one\r\ntwo\r\nthree\r\n",
    ".editorconfig": "root = true\n[*]\nend_of_line = lf\ninsert_final_newline = true\nindent_style = space\n",
    ".clang-format": "BasedOnStyle: LLVM\nIndentWidth: 4\nAllowShortFunctionsOnASingleLine: None\n",
    ".github/pull_request_template.md": "## Overview\n\n<!-- Describe it -->\n",
}
OPTIONS = """\
[[option]]
name = "n-max"
type = "int"
default = 8
min = 1
max = 64
help = "longest draft"

[[option]]
name = "cache-size"
type = "int"
default = 4
min = 0
max = 9
group = "cache"
help = "size of the cache"
"""
WIRING = '''\
subject = "common : wire the drafter"
reason = "The engine must know its options."
group = "core"
facts.two_arguments = { file = "common/common.h", contains = "int n_max" }

[[edit]]
file = "common/engine.cpp"
after = "// drafters"
text = """
{% for option in options %}
int suffix_{{ option.member }} = step({{ option.default }}{{ ", 0" if facts.two_arguments else "" }});
{% endfor %}
"""
'''
GROUPS = """\
[[group]]
name = "core"
patches = ["common : add the index"]

[[group]]
name = "cache"
patches = ["docs : describe the cache"]
"""
INDEX = {
    "common/suffix-tree.cpp": '#include "common.h"\n\nint depth() {\n    return COMMON_SPECULATIVE_TYPE_NONE + 3;\n}\n',
    "common/CMakeLists.txt": "add_library(common STATIC\n    engine.cpp\n    suffix-tree.cpp\n)\n",
    "tests/test-suffix-tree.cpp": "int depth();\n\nint main() {\n    return depth() == 3 ? 0 : 1;\n}\n",
    "tests/CMakeLists.txt": FILES["tests/CMakeLists.txt"] + "add_executable(test-suffix-tree test-suffix-tree.cpp)\n",
}
CACHE_NOTES = {"notes.txt": NUMBERED.replace("line 5\n", "line 5\na cache\n").replace("line 30\n", "line 30, cached\n")}


def git(folder, *args):
    person = ["-c", "user.name=Tester", "-c", "user.email=tester@example.invalid"]
    env = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(["git", *person, *map(str, args)], cwd=folder, env=env, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def file_url(folder):
    return f"file://{folder.as_posix()}"  # not every git on Windows takes the third slash of as_uri()


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def commit(folder, message, files):
    write(folder, files)
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--allow-empty", "-m", message)
    return git(folder, "rev-parse", "HEAD")


def replace_in(path, old, new):
    assert old.encode() in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


def snapshot(root):
    """Every byte of a project outside its work folder."""
    paths = (path for path in root.rglob("*") if path.is_file() and ".work" not in path.relative_to(root).parts)
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def everything_under(folder):
    """Every name, size and time, to show that a command wrote nothing."""
    return {
        path: (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None for path in folder.rglob("*")
    }


@dataclass
class Miniature:
    upstream: Path
    root: Path

    @classmethod
    def create(cls, folder):
        self = cls(folder / "upstream", folder / "my fork (é中)")
        self.upstream.mkdir()
        git(self.upstream, "init", "--quiet", "--initial-branch=master")
        commit(self.upstream, "start", {"notes.txt": ""})
        pinned = self.release("b100", "first release", FILES)
        pin = f'# the pin\n[upstream]\nurl = "https://example.invalid/up"\ntag = "b100"\ncommit = "{pinned}"\n'
        # On Windows a long path would move the work folder to the cache, and a copy of the project would lack it.
        pin += 'mirror = "../upstream"\n\n[build]\nwork_dir = ".work"\n'
        write(self.root, {"fork.toml": pin, "patches/series": ""})
        write(self.root, {"patches/groups.toml": GROUPS, "templates/options.toml": OPTIONS})
        write(self.root, {"templates/wiring/patch.toml": WIRING})
        shutil.copy(BUNDLED / "templates" / "pr-facts.md.j2", self.root / "templates")
        apply(self.project)
        commit(self.tree, "common : add the index\n\nDrafts come from it.", INDEX)
        commit(self.tree, "docs : describe the cache\n\nUsers must know.", CACHE_NOTES)
        export(self.project)
        generate(self.project, None)
        shutil.rmtree(self.project.workspace.backups)
        return self

    def copy_to(self, folder):
        shutil.copytree(self.root.parent, folder)
        return Miniature(folder / self.upstream.name, folder / self.root.name)

    @property
    def project(self):
        return Project.at(self.root)

    @property
    def tree(self):
        return self.project.workspace.tree

    @property
    def patches(self):
        return sorted((self.root / "patches").glob("*.patch"))

    def release(self, tag, message, files):
        made = commit(self.upstream, message, files)
        git(self.upstream, "tag", tag)
        return made

    def clone(self, name, *options):
        git(self.upstream.parent, "clone", "--quiet", *options, file_url(self.upstream), name)
        return self.upstream.parent / name


def source_archive(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        members = {f"llama.cpp/{name}": text for name, text in files.items()} | {"setup.py": "raise SystemExit"}
        for name, text in members.items():
            member = tarfile.TarInfo(f"sdist/{name}")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


@contextmanager
def loopback(respond):
    """An HTTP server; `respond(path)` gives the status, the body and the length to announce."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, length = respond(self.path)
            self.send_response(status)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
