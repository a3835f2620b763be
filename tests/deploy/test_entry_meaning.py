"""Entries written in many ways, and what llama-swap starts for them before and after a promotion's edit."""

import json
import os
import random
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from llama_suffix.deploy.entry_command import EntryCommand
from llama_suffix.deploy.entry_text import rewrite
from llama_suffix.llama.flags import Flags
from llama_suffix.swap.config_editor import ConfigFile

from support.lab import claimed_ports, lab_fixture  # noqa: F401
from support.swap_configs import config_of
from support.swap_harness import SwapHarness

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(sys.platform == "win32", reason="The entries use sh.")]

SEEDS = range(int(os.environ.get("ENTRY_SEEDS", "12")))
KEPT = ["-c 4096", "-c 8", "--jinja", "--seed -1", "--alias ${MODEL_ID}", "-ot 'blk\\.1=CPU'", '--lora "Bob\'s é"']
KEPT += ["--api-key ${key}", '--chat-template-kwargs \'{"a":"<b>"}\'', "--grammar ''", "--draft-min 1 ${env.MORE}"]
DROPPED = ["--spec-draft-n-max 3", "--draft-p-min '0.5'", "--spec-ngram-mod-n-max 64"]
TYPES = ["", "--spec-type draft-mtp", '--spec-type "ngram-mod,draft-mtp"', "--spec-type mtp:n_max=2"]
DRAFTING = ("--spec-", "--draft-")


def recorder(folder):
    folder.mkdir()
    path = folder / "llama-server"
    path.write_text('#!/bin/sh\nprintf "%s\\n" "$0" "$LD_LIBRARY_PATH" "$KEPT" "$@" > "$RECORD"\n')
    path.chmod(0o755)
    return path


def scalar(chance, lines, indent):
    """The lines of a command in one of YAML's styles."""
    style, gap = chance.choice(["|", "|-", "|+", ">", ">-", "'", '"', ""]), f"\n{indent}"
    if style.startswith("|"):
        return f"{style}  # why" + "".join(f"{gap}{line}" for line in lines)
    if style.startswith(">"):
        return style + "".join(gap + line for line in lines)
    if style == '"':
        return '"' + chance.choice([" ", gap, "\\t"]).join(json.dumps(line)[1:-1] for line in lines) + '"'
    text = chance.choice([" ", gap]).join(lines)
    return "'" + text.replace("'", "''") + "'" if style or text[0] in "'\"" else f"{text}  # why"


def entry_of(seed, server):
    """Its macros and its text."""
    chance = random.Random(seed)
    flags = [*chance.sample(KEPT, 4), *chance.sample(DROPPED, chance.randrange(3)), chance.choice(TYPES), "-m m"]
    flags = [flag for flag in chance.sample(flags, len(flags)) if flag]
    lines = [chance.choice(["", "nice ", "env A=1 "]) + shlex.quote(str(server)), *flags]
    if chance.random() < 0.3:
        script = " ".join(lines).replace("\\", "\\\\").replace('"', '\\"')
        lines = ["sh -c", f'"cd . && exec {script}{chance.choice(["", " 2>&1"])}"']
    macros = {"": "", "own": ""}
    for depth in range(chance.randrange(3)):
        start, end = sorted(chance.sample(range(len(lines) + 1), 2))
        place = "own" if macros["own"] or chance.random() < 0.3 else ""
        indent = "      " if place else "  "
        text = scalar(chance, lines[start:end], indent + "  ")
        macros[place] += f"{indent}m{seed}_{depth}: {text}\n"
        lines[start:end] = [f"${{m{seed}_{depth}}}"]
    cmd = scalar(chance, lines, "      ")
    if cmd.startswith("|"):
        head, *rest = cmd.split("\n")
        ends = chance.choice(["", " \\", "\n      # it's ${gone}", "\n", "\t"])
        cmd = "\n".join([head, *(line + ends for line in rest[:-1]), rest[-1]])
    env = [
        f"RECORD=seen{seed}",
        "KEPT=a b",
        *chance.sample(["LD_LIBRARY_PATH=/kit", "LLAMA_ARG_SPEC_DRAFT_N_MAX=3"], 1),
    ]
    env = chance.sample(env, len(env))
    env = chance.choice([f" {json.dumps(env)}", "".join(f"\n    - {each}  # why" for each in env)])
    fields = [f"    cmd: {cmd}\n", f"    env:{env}\n", "    proxy: http://127.0.0.1:PORT\n"]
    fields += ["    macros:\n" * bool(macros["own"]) + macros["own"]]
    return macros[""], f"  e{seed}:\n" + "".join(chance.sample(fields, len(fields)))


def started(lab, macros, entries, port):
    """For each entry: the program, its library path, another variable, and its arguments."""
    ids = [f"e{seed}" for seed in SEEDS]
    config, folder = lab.root / "all.yaml", lab.root / str(port)
    text = f"groups: {{all: {{swap: false, members: {ids}}}}}\nmacros:\n  key: hush\n{macros}models:\n{entries}"
    config.write_text(text.replace(":PORT", f":{port + 1}"), encoding="utf-8", newline="")
    folder.mkdir()
    swap = SwapHarness(config, folder, port)
    lab.cleanup.callback(swap.close)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(swap.load, ids))
    return [(folder / f"seen{seed}").read_text().splitlines() for seed in SEEDS]


def test_llama_swap_starts_the_same_command_but_for_the_program_and_its_drafter(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("MORE", "--metrics -t 2")
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    old, new = recorder(tmp_path / "old"), recorder(lab.root / "new")
    macros, before, after = "", "", ""
    for seed in SEEDS:
        own, text = entry_of(seed, old)
        head, newline = f"macros:\n  key: hush\n{own}models:\n", "\r\n" if seed % 3 else "\n"
        entry = config_of(lab, (head + text).replace("\n", newline)).entry(f"e{seed}")
        file, command = ConfigFile.read(entry.file), EntryCommand.of(lab.project, entry, new, Flags())
        assert "hush" not in rewrite(file, command.for_suffix(lab.project, entry.id, Flags())), head + text
        edited = file.text.replace(newline, "\n")
        assert edited.startswith(head)
        macros, before, after = macros + own, before + text, after + edited.removeprefix(head)
        file.take_fields(entry.id, sorted(file.fields_set[entry.id]), ConfigFile.read(file.path))
        assert file.content == file.original

    ports = [lab.cleanup.enter_context(claimed_ports()) for _ in range(2)]
    for was, now in zip(started(lab, macros, before, ports[0]), started(lab, macros, after, ports[1]), strict=True):
        assert now[:3] == [str(new), was[1] and f"{new.parent}:{was[1]}", "a b"]
        assert without_drafting(now[3:]) == without_drafting(was[3:])
        drafting = {flag: now[place + 1] for place, flag in enumerate(now) if flag.startswith(DRAFTING)}
        assert Path(drafting.pop("--spec-suffix-cache-file")).parent == lab.project.workspace.drafter_caches
        assert drafting == {"--spec-type": "suffix,draft-mtp" if "--spec-type" in was else "suffix"}


def without_drafting(words):
    pairs = zip(["", *words], words, strict=False)
    return [word for last, word in pairs if not (word.startswith(DRAFTING) or last.startswith(DRAFTING))]
