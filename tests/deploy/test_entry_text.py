"""What a promotion does to the text of a config. No llama-swap runs here."""

import random
import re
from dataclasses import replace
from pathlib import PurePosixPath

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.deploy.entry_command import EntryCommand
from llama_suffix.deploy.entry_text import rewrite
from llama_suffix.llama.flags import Flags
from llama_suffix.swap.config_editor import ConfigFile

from support.lab import lab_fixture  # noqa: F401
from support.swap_configs import config_of

CACHE = "--spec-suffix-cache-file c"


def rewritten(lab, text, server="/new/llama-server", *, windows=False, stock=None):
    """The file and the diff that is shown."""
    entry = replace(config_of(lab, text).entry("prod"), windows=windows)
    command, file = EntryCommand.of(lab.project, entry, PurePosixPath(server), Flags()), ConfigFile.read(entry.file)
    if stock:
        command = command.for_stock(Flags.parse(stock), Flags())
    else:
        command = command.for_suffix(lab.project, "prod", Flags.parse(CACHE))
    return file, rewrite(file, command)


def sides(marked):
    """Of a text in which each change is written as «before→after»."""
    parts = marked.replace("»", "«").split("«")
    return ["".join(part.split("→")[side] if "→" in part else part for part in parts) for side in (0, 1)]


CHANGES = {
    "a block with comments and macros": """
macros:
  key: hush
  root: /opt
models:
  prod:   # big
    cmd: |  # why
      «${root}/b1/llama-server→/new/llama-server»
        # --spec-draft-n-max 9 was worse
        -m "${root}/my model.gguf"   --api-key ${key}
        --spec-type «→suffix,»draft-mtp
«        --spec-draft-n-max 3
→»        --port ${PORT}«→
        CACHE»

    # about ttl
    ttl: 5
""",
    "continuations": """
models:
  prod:
    cmd: |-
      "«/old→/new»/llama-server" \\
        --spec-type '«ngram-mod→suffix»,draft-mtp' \\
«        --spec-ngram-mod-n-max 64 --draft-p-min 0.5 \\
→»        -m m.gguf«→ \\
        CACHE»""",
    "shared macros": """
macros:
  key: hush
  server: |
    /old/llama-server
    # for all
    --port ${PORT} --api-key ${key}
  types: draft-mtp
  n: 3
  common: --spec-draft-n-max ${n} -ngl 99 --spec-draft-p-min 0.6
  limit: --spec-draft-n-min 1
models:
  other: {cmd: "${server} ${common}"}
  prod:
    macros: {size: -c 4096}
    cmd: >
      «${server}→/new/llama-server --port ${PORT} --api-key ${key}» -m m.gguf« ${limit}→»
      «${common}→-ngl 99» --spec-type «→suffix,»${types} ${size}«→ CACHE»
""",
    "a plain line with another fork's types": """
models:
  prod:
    cmd: «→/new/»llama-server --spec-type «ngram-mod:n_max=64,n_min=2→suffix,draft-mtp» -t 2
      «--spec-type mtp:p_min=0.0 →»-m m «--draft-max 3→CACHE»  # fast
""",
    "double quotes": r"""
models:
  prod:
    cmd: "«→/new/»llama-server -m \"caf\u00e9 1.gguf\"\n --spec-type «→suffix,»draft-dflash \
      --spec-draft-n-max 15«→ CACHE»"
""",
    "a script in single quotes": """
models:
  prod:
    cmd: 'sh -c ''. vars; exec «→/new/»llama-server -m "$M" «→--spec-type suffix CACHE »>> log 2>&1'''
""",
    "variables": """
macros: {kit: /kit}
models:
  prod:
    env:
«      - LLAMA_ARG_SPEC_DRAFT_N_MAX=3
→»      # the kit
      - 'LD_LIBRARY_PATH=«→/new:»${kit}'
      - HF_TOKEN=hush
    cmd: env «LLAMA_ARG_SPEC_TYPE=draft-mtp →»A=1 «→/new/»llama-server -m m«→ --spec-type suffix,draft-mtp CACHE»
""",
    "variables in one line": """
models:
  prod:
    env: [«LLAMA_ARG_SPEC_DRAFT_P_MIN=0.6, →»HF_TOKEN=hush«, LLAMA_ARG_SPEC_TYPE=draft-mtp→»]
    cmd: &own «→/new/»llama-server --api-key 'a hush' -m m«→ --spec-type suffix,draft-mtp CACHE»
""",
    "the only variable": """
models:
  prod:
    env:
      # tuned in May
«      - LLAMA_ARG_SPEC_DRAFT_N_MAX=3
→»    # the big one
    cmd: «→/new/»llama-server -m m«→ --spec-type suffix CACHE»
""",
    "tabs": """
models:
  prod:
    ttl:\t5\t# seconds
    cmd: |
      «→/new/»llama-server\t-m m
      \t--spec-type\t«→suffix,»draft-mtp -c 1«\t--spec-draft-n-max\t3→ CACHE»
""",
    "a quote that closes at the margin": """
models:
  prod:
    cmd: "«→/new/»llama-server -m m
    -c 1«→ --spec-type suffix CACHE»"
""",
    "flags from the environment": """
models:
  prod:
    cmd: «→/new/»llama-server ${env.FIRST} -m m --spec-type «→suffix,»${env.MY_TYPE}
      «--spec-draft-n-max 3 →»${env.MORE}«→ CACHE»
""",
    "a script with comments and a quoted operator": """
models:
  prod:
    cmd: |
      bash -c "
      . vars # it's needed
      exec «→/new/»llama-server --reasoning-budget-message '</think>' -m m «→--spec-type suffix CACHE »# why
      "
""",
    "an anchor": """
base: &base
  cmd: |
    llama-server -m ${MODEL_ID}.gguf
models:
  other: *base
  prod:
«→    cmd: |
      /new/llama-server -m ${MODEL_ID}.gguf --spec-type suffix CACHE
»    <<: *base
""",
}


@pytest.mark.parametrize("saved_on_windows", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_only_the_program_and_the_drafters_flags_change(lab, name, saved_on_windows):
    marked = CHANGES[name].replace("CACHE", CACHE)
    before, after = sides("\ufeff" + marked.replace("\n", "\r\n") if saved_on_windows else marked)
    file, diff = rewritten(lab, before)
    assert file.content.decode() == after
    shown = diff.replace("'SAME-AS-PRODUCTION ", "'a ").replace("SAME-AS-PRODUCTION", "hush").splitlines()[2:]
    for sign, own, other in (("-", before, after), ("+", after, before)):
        changed = [line for line in own.splitlines() if line not in other.splitlines()]
        assert [line[1:] for line in shown if line[0] == sign] == changed
    assert "hush" not in diff
    file.take_fields("prod", sorted(file.fields_set["prod"]), ConfigFile.read(file.path))
    assert file.content == file.original


@pytest.mark.parametrize(
    ("marked", "windows"),
    [
        ("«llama-server→'''/my new/llama-server''» -m m«→ --spec-type suffix CACHE'»", False),
        ("""«C:\\b1\\llama-server.exe→'"/my new/llama-server"» -m m«→ --spec-type suffix CACHE'»""", True),
        ('cmd /c «"→»call v.bat && «llama-server→"/my new/llama-server"» -m m«"→ --spec-type suffix CACHE»', True),
    ],
)
def test_quotes_change_only_where_a_path_with_a_space_needs_it(lab, marked, windows):
    before, after = sides(f"models:\n  prod:\n    cmd: {marked}\n".replace("CACHE", CACHE))
    assert rewritten(lab, before, "/my new/llama-server", windows=windows)[0].text == after


def test_the_official_build_gets_stocks_flags_in_place_of_ours(lab):
    cmd = "«/a→/new»/llama-server --spec-type «suffix,→»draft-mtp -m m «--spec-suffix-keys proxy→--spec-draft-n-max 2»"
    before, after = sides(f"models:\n  prod:\n    cmd: {cmd}\n")
    assert rewritten(lab, before, stock="--spec-type draft-mtp --spec-draft-n-max 2")[0].text == after


def test_the_official_build_keeps_no_draft_model_that_it_was_measured_without(lab):
    cmd = "«/a→/new»/llama-server -m m «-md d →»--spec-type «draft-simple→ngram-mod»"
    before, after = sides(f"models:\n  prod:\n    cmd: {cmd}\n")
    assert rewritten(lab, before, stock="--spec-type ngram-mod")[0].text == after


def test_the_dropped_limit_and_the_macro_that_is_left_are_named(lab, capsys):
    rewritten(lab, sides(CHANGES["shared macros"])[0])
    said = capsys.readouterr().err
    assert "runs without `--spec-draft-n-min 1 --spec-draft-n-max 3 --spec-draft-p-min 0.6`" in said
    assert "no longer uses ${server}, ${limit}, ${common}," in said


@pytest.mark.parametrize(
    ("shared", "fields", "name"),
    [
        ("macros: {key: hush, server: llama-server --api-key KEY}", "cmd: ${server} -m m", "${server}"),
        ("a: &a {cmd: llama-server -m m --api-key KEY}", "<<: *a", "the shared cmd"),
        ("a: &a [LD_LIBRARY_PATH=/kit, HF_TOKEN=KEY]", "env: *a\n    cmd: llama-server -m m", "the shared env"),
    ],
)
def test_a_key_is_never_copied_out_of_a_macro_or_an_anchor(lab, capsys, shared, fields, name):
    text = "macros: {key: hush}\n" * ("macros" not in shared) + f"{shared}\nmodels:\n  prod:\n    {fields}\n"
    with pytest.raises(Failure, match=re.escape(f"own copy of {name}, and that would write a key out")):
        rewritten(lab, text.replace("KEY", "hush"))
    text = re.sub(r"(llama-server[^,}\n]*|HF_TOKEN=)KEY", r"'\1${key}'", text)
    assert rewritten(lab, text)[0].text.count("hush") == 1
    assert f"no longer uses {name}," in capsys.readouterr().err


@pytest.mark.parametrize(
    "cmd",
    [
        r'"llama-server -m m --api-key\nhush"',
        "llama-server -m m --api-key hush${n}",
        "llama-server -m m --api-key ${env.A}hush${env.B}hushed",
        "llama-server -m m  # was: --api-key hush",
    ],
)
def test_a_key_is_hidden_however_it_is_written(lab, cmd):
    assert "hush" not in rewritten(lab, f"macros: {{n: 1}}\nmodels:\n  prod:\n    cmd: {cmd}\n")[1]


@pytest.mark.thorough
def test_the_command_is_right_wherever_macros_cut_it(lab):
    plain = "nice /old/llama-server --spec-draft-n-max 3 -m 'a b' --spec-type ngram-mod,draft-mtp -np 3 --draft-p-min 1"
    wanted = ["-m", "a b", "--spec-type", "suffix,draft-mtp", "-np", "3", *CACHE.split()]
    for seed in range(60):
        chance = random.Random(seed)
        a, b, c, d = sorted(chance.sample(range(len(plain) + 1), 4))
        macros = f'macros:\n  inner: "{plain[b:c]}"\n  outer: "{plain[a:b]}${{inner}}{plain[c:d]}"\n'
        cmd = f"{plain[:a]}${{outer}}{plain[d:]}"
        style = chance.choice(["{}", '"{}"', "|\n      {}", ">-\n      {}"])
        file, _ = rewritten(lab, f"{macros}models:\n  prod:\n    cmd: {style.format(cmd)}\n")
        command = replace(config_of(lab, file.text).entry("prod"), windows=False).command(filled=False)
        assert (command.wrapper.words, command.program, command.arguments) == (("nice",), "/new/llama-server", wanted)
        assert file.text.startswith(macros)


def test_a_macro_may_be_a_windows_folder_that_ends_in_a_backslash(lab):
    cmd = "«${dir}llama-server.exe→/new/llama-server» -m ${dir}m.gguf«→ --spec-type suffix CACHE»"
    before, after = sides(f"macros:\n  dir: C:\\llama\\\nmodels:\n  prod:\n    cmd: {cmd}\n".replace("CACHE", CACHE))
    assert rewritten(lab, before, windows=True)[0].text == after


def test_lines_that_end_in_cr_alone_are_named(lab):
    with pytest.raises(Failure, match="CR alone"):
        rewritten(lab, "models:\r  prod:\r    cmd: |\r      llama-server -m m\r")
