"""A folder to measure in, with scripted servers and a stand-in for llama-swap."""

import json
import shlex
import socket
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest
import tomlkit

from llama_suffix.core import command_line
from llama_suffix.core.project import Project
from llama_suffix.measure.definitions import MeasureRequest

from support.swap_harness import SwapHarness

STAND_IN = Path(__file__).with_name("server_stand_in.py")
BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


class Lab:
    def __init__(self, root):
        self.root = root
        self.calls_file = root / "calls.jsonl"
        self.swaps = []
        self.cleanup = ExitStack()
        self.settings = {}
        self.configure(measure={"model": str(self.model("mtp.gguf"))}, gate={"download": False})

    def configure(self, **sections):
        for name, keys in sections.items():
            self.settings[name] = self.settings.get(name, {}) | keys
        (self.root / "fork.local.toml").write_text(tomlkit.dumps(self.settings), encoding="utf-8")

    @property
    def project(self):
        return Project.at(self.root)

    def model(self, name, mtp=True, context=65536):
        """A GGUF header, which is all that a scripted server needs."""
        out = gguf.GGUFWriter(self.root / name, "qwen35")
        out.add_name(name)
        out.add_context_length(context)
        out.add_nextn_predict_layers(1)
        out.add_tensor("blk.1.nextn.eh_proj.weight" if mtp else "output.weight", np.zeros(64, dtype=np.float32))
        out.write_header_to_file()
        out.write_kv_data_to_file()
        out.write_tensors_to_file()
        out.close()
        return self.root / name

    def launcher(self, name, argv):
        path = self.root / name / ("llama-server.cmd" if sys.platform == "win32" else "llama-server")
        path.parent.mkdir(exist_ok=True)
        words = [str(word) for word in argv]
        if sys.platform == "win32":
            path.write_text(f"@{subprocess.list2cmdline(words)} %*\n")
        else:
            path.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        path.chmod(0o755)
        return str(path)

    def server(self, name, calls=None, **script):
        """A scripted server. Scripting the same name again changes how it behaves, but not its fingerprint."""
        path = self.root / f"{name}.json"
        path.write_text(json.dumps({"name": name, "calls": str(calls or self.calls_file), **script}))
        return self.launcher(name, [sys.executable, "-S", STAND_IN, path])

    def request(self, candidate, *, model=None, **options):
        options = {"workloads": "counting,json", "max_tokens": 48} | options
        return MeasureRequest(model=model and str(model), candidate=str(candidate), **options)

    def calls(self):
        lines = self.calls_file.read_text().splitlines() if self.calls_file.exists() else []
        return [json.loads(line) for line in lines]

    def survivors(self):
        return [call["pid"] for call in self.calls() if is_alive(call["pid"])]

    def hanging_server(self):
        path = self.root / "hanging"
        return int(wait_for(lambda: path.exists() and path.read_text()))

    def production_cmd(self, name="own", model=None, flags="-c 4096", server=None, **script):
        server = server or self.server(name, calls=self.root / "production-calls.jsonl", **script)
        cmd = command_line.join([str(server), "-m", str(model or self.root / "mtp.gguf")])
        return f"{cmd} {flags} --host 127.0.0.1 --port ${{PORT}}"

    def swap(
        self, server=None, model=None, flags="-c 4096", key=None, *, entries=None, more="", loaded=("prod",), **options
    ):
        """A llama-swap with the entry "prod" loaded. `entries` gives the YAML of their fields, and `more` the rest."""
        program = {name: options.pop(name) for name in ("dialect", "watches_config") if name in options}
        entries = {"prod": "", "org/sandbox": ""} | (entries or {})
        cmd = (
            ""
            if all("cmd:" in each for each in entries.values())
            else self.production_cmd("production", model, flags, server)
        )
        port = self.cleanup.enter_context(claimed_ports())
        text = f"startPort: {port + 1}\n" + (f"apiKeys: [{key}]\n" if key and "apiKeys" not in more else "")
        text += f"{more}\nmodels:\n"
        for id, fields in entries.items():
            text += f"  {id}:\n" + textwrap.indent(
                f"{fields}\n".lstrip() + f"cmd: |\n  {cmd}\n" * ("cmd:" not in fields), " " * 4
            )
        config = self.root / "swap.yaml"
        config.write_text(text, encoding="utf-8", newline="")
        (self.root / "service").mkdir(exist_ok=True)
        swap = SwapHarness(config, self.root / "service", port, key, **program)
        self.cleanup.callback(swap.close)
        self.swaps.append(swap)
        for id in loaded:
            swap.load(id)
        assert set(loaded) <= set(swap.states), swap.log.read_text()
        swap.history.clear()
        self.configure(swap={"url": swap.url, "config": str(config), "idle_seconds": 0.1, **options})
        return swap

    @contextmanager
    def request_in_flight(self, swap, model="prod", route="/completion"):
        """Its reply must be whole."""
        file = self.root / "held"
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(swap.ask, model, route, {"hold": str(file), "model": model})
            wait_for(lambda: file.exists() or reply.done())
            try:
                yield
            finally:
                file.unlink(missing_ok=True)
            assert reply.result() == {"whole": True}

    def most_at_once(self):
        """How many scripted servers had a process at the same time."""
        files = [self.calls_file, self.root / "production-calls.jsonl"]
        return max(
            1 + json.loads(line)["others"] for file in files if file.exists() for line in file.read_text().splitlines()
        )


@contextmanager
def claimed_ports():
    """The first of 15 ports that no other test gets, in any process, even while nothing listens on them.

    The claim is a socket on the port before them. All are below those that the system hands out.
    """
    for port in range(20000, 32000, 16):
        try:
            claim = socket.create_server(("127.0.0.1", port))
        except OSError:
            continue
        with claim:
            if all(map(is_free, range(port + 1, port + 16))):
                yield port + 1
                return
    pytest.fail("There are no free ports.")


def is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


@pytest.fixture(name="lab")
def lab_fixture(tmp_path, monkeypatch):
    root = tmp_path / "my lab"
    root.mkdir()
    monkeypatch.setenv("LLAMA_SUFFIX_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("LLAMA_SWAP_API_KEY", raising=False)
    monkeypatch.chdir(root)
    lab = Lab(root)
    with lab.cleanup:
        yield lab


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for(condition):
    """The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result
