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
        ([NUMBER | {"max": 2**31}], "max: Input should be less than 2147483648"),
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


def rendered(folder, header, content, text="new"):
    edit = f'[[edit]]\nfile = "f"\nwithin = "struct b"\nreplace = "old"\ntext = "{text}"\n'
    options = "".join(
        f'[[option]]\nname = "{group}-x"\ntype = "bool"\ndefault = true\nhelp = "h"\ngroup = "{group}"\n'
        for group in ("core", "later", "mine")
    )
    write(folder, {"options.toml": options, "p/patch.toml": f'subject = "s"\nreason = "r"\n{header}\n{edit}'})
    return Templates(folder, ["core", "later"]).render("p", lambda _: content, lambda _: content)["f"]


def test_an_anchor_is_looked_for_within_one_definition(tmp_path):
    content = b"struct a {\n old\n};\nstruct b {\n %s\n};\nstruct c {\n old\n};\n"
    assert rendered(tmp_path, "", content % b"old") == content % b"new"
    with pytest.raises(Failure, match="'old' is missing"):
        rendered(tmp_path, "", content % b"gone")


def test_a_patch_takes_its_groups_options_and_a_private_one_the_rest(tmp_path):
    names = "{{ own_options | map(attribute='name') | join(' ') }}"
    write(tmp_path, {"q/patch.toml": 'subject = "s"\nreason = "r"\ngroup = "core"\ntakes_options = true\nedit = []'})
    assert rendered(tmp_path, 'group = "later"\ntakes_options = true', b"struct b old", names) == b"struct b later-x"
    assert rendered(tmp_path, "takes_options = true", b"struct b old", names) == b"struct b later-x mine-x"
    with pytest.raises(Failure, match="unknown group 'latter'"):
        rendered(tmp_path, 'group = "latter"', b"struct b old")


def test_a_shared_fact_stands_for_the_text_that_fits_upstream(tmp_path):
    fact = '[facts.kind]\nfile = "f"\ncontains = "newer"\nthen = "this"\notherwise = "that"\n'
    write(tmp_path, {"upstream/facts.toml": fact})
    assert rendered(tmp_path, "", b"struct b old newer", "{{ facts.kind }}") == b"struct b this newer"
    assert rendered(tmp_path, "", b"struct b old", "{{ facts.kind }}") == b"struct b that"
