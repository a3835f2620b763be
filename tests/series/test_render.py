"""The list of options, and placing generated code."""

import random
import shutil
import subprocess

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.reading import validate
from llama_suffix.series.options import Options
from llama_suffix.series.render import Templates, cpp_comment, cpp_literal

from support.miniature import WIRING, write

NUMBER = {"name": "n", "type": "int", "default": 2, "min": 1, "max": 3, "help": "a number"}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ([NUMBER | {"default": 4}], "outside 1 to 3"),
        ([NUMBER | {"default": True}], "needs a default of type int"),
        ([NUMBER | {"max": None}], "needs min and max"),
        ([NUMBER | {"max": 2**31}], "32-bit"),
        ([NUMBER | {"name": "class"}], "keyword"),
        ([NUMBER | {"name": 'a"b'}], "pattern"),
        ([NUMBER | {"at_most": "other"}], "names no numeric option"),
        ([NUMBER, NUMBER], "declared twice"),
        ([{"name": "c", "type": "choice", "default": "x", "choices": ["y"], "help": "h"}], "not one of its choices"),
    ],
)
def test_a_wrong_option_is_refused(options, complaint):
    with pytest.raises(Failure, match=complaint):
        validate(Options, {"option": options}, "options.toml")


@pytest.fixture
def render(tmp_path):
    options = '[[option]]\nname = "n"\ntype = "bool"\ndefault = true\nhelp = "h"\n'
    write(tmp_path, {"options.toml": options, "wiring/patch.toml": WIRING})
    return lambda content: Templates(tmp_path, ["core"]).render("wiring", lambda _: None, lambda _: content)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(b"nothing\n", "is missing from common/engine.cpp"), (b"// drafters\n" * 2, "matches 2 times"), (None, "exist")],
)
def test_an_anchor_must_match_exactly_once(render, content, complaint):
    with pytest.raises(Failure, match=complaint):
        render(content)


def test_generated_lines_take_the_files_line_ends(render):
    assert render(b"// drafters\r\nend\r\n") == {
        "common/engine.cpp": b"// drafters\r\nint suffix_n = step(True);\r\nend\r\n"
    }


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a compiler with gcc's flags")
def test_any_text_stays_text_in_cpp(tmp_path):
    rng = random.Random(0)
    texts = ["".join(rng.choices('"\\?/*%\n\t7aé中 ', k=rng.randrange(12))) for _ in range(200)]
    lines = "".join(f"// {cpp_comment(text)}\nputs_all({cpp_literal(text)});\n" for text in texts)
    printer = 'void puts_all(const char * s) { while (*s) printf("%02x", *s++ & 255); puts(""); }'
    (tmp_path / "a.cpp").write_text(f"#include <cstdio>\n{printer}\nint main() {{\n{lines}}}\n")
    subprocess.run(["c++", "a.cpp", "-o", "a.exe"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.exe"], text=True).split("\n")[:-1] == [
        t.encode().hex() for t in texts
    ]


def rendered(folder, header, groups, content):
    edit = '[[edit]]\nfile = "f"\nwithin = "struct b"\nreplace = "old"\ntext = "new"\n'
    write(folder, {"options.toml": "option = []", "p/patch.toml": f'subject = "s"\nreason = "r"\n{header}\n{edit}'})
    return Templates(folder, ["core", "later"], groups).render("p", lambda _: None, lambda _: content)


def test_an_anchor_is_looked_for_within_one_definition(tmp_path):
    content = b"struct a {\n old\n};\nstruct b {\n %s\n};\nstruct c {\n old\n};\n"
    assert rendered(tmp_path, "", None, content % b"old") == {"f": content % b"new"}
    with pytest.raises(Failure, match="'old' is missing"):
        rendered(tmp_path, "", None, content % b"gone")


def test_a_patch_is_left_out_of_the_branches_before_its_group(tmp_path):
    assert rendered(tmp_path, 'group = "later"', ["core"], b"struct b old") == {}
    assert rendered(tmp_path, 'group = "later"', ["core", "later"], b"struct b old") == {"f": b"struct b new"}
    with pytest.raises(Failure, match="unknown group 'latter'"):
        rendered(tmp_path, 'group = "latter"', None, b"struct b old")
