"""Builds card_stand_in.cpp, the back end in which faults can be planted."""

from pathlib import Path

from support.windows_programs import compile_source


def install(project, stage):
    ggml = project.workspace.tree / "ggml"
    source = Path(__file__).with_suffix(".cpp").read_text()
    flags = ["-O2", "-shared", "-fPIC", f"-I{ggml / 'include'}", f"-I{ggml / 'src'}"]
    compile_source("c++", stage / "libggml-sycl.so", source, *flags, *stage.glob("libggml-base.so*"))
