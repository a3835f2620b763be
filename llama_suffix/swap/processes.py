"""llama-swap's own process and the servers of its models, looked at without making it load anything."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from urllib.parse import quote, urlsplit

import psutil
import requests

from llama_suffix.core import command_line
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.core.reading import read_text
from llama_suffix.llama.server import Body, Endpoint, direct_session
from llama_suffix.swap.api import Running, Swap
from llama_suffix.swap.config import SwapConfig


@dataclass(frozen=True)
class SwapProcess:
    handle: psutil.Process
    folder: Path
    watches_config: bool


def listening_at(url: str) -> Iterator[psutil.Process]:
    """On this machine. Looking at them may raise psutil.Error."""
    address = urlsplit(url)
    own = {"localhost", *(each.address for card in psutil.net_if_addrs().values() for each in card)}
    for each in psutil.net_connections("tcp") if address.hostname in own else []:
        if each.status == psutil.CONN_LISTEN and each.pid and each.laddr[1:] == (address.port,):
            yield psutil.Process(each.pid)


def swap_process(project: Project) -> SwapProcess | None:
    with suppress(psutil.Error):
        for process in listening_at(project.config.swap.url or ""):
            words = process.cmdline()
            if any(re.match(r"--?config", word) for word in words) or "llama-swap" in process.name():
                watches = any(re.fullmatch(r"--?watch-config(=(1|t|true))?", word.lower()) for word in words)
                return SwapProcess(process, Path(process.cwd()), watches)
    return None  # a proxy or a container may hold the port


def working_folder(project: Project, config_file: Path) -> Path:
    """Where the relative paths of an entry start."""
    if configured := project.config.swap.working_dir:
        return project.path(configured)
    process = swap_process(project)
    return process.folder if process else config_file.parent


@dataclass(frozen=True)
class ModelServer(Endpoint):
    project: Project
    model: Running

    def send(self, route: str, body: Body, timeout: float) -> requests.Response:
        url, key = self._address
        try:
            with direct_session(key) as session:
                return session.request("GET" if body is None else "POST", url + route, json=body, timeout=timeout)
        except (requests.RequestException, ValueError) as error:
            raise self.failure(f"gave no proper answer to {route} ({type(error).__name__})") from None

    def failure(self, what: str, reply: str = "") -> Failure:
        """Without the reply, which may come from another program and hold a key."""
        return Failure(f"The server of {self.model.id!r} {what}.", "Read its log in llama-swap.")

    def activity(self) -> tuple[bool, list[object]]:
        """Whether it works on a request, and a value that changes with each. Another program counts as idle."""
        with suppress(Failure, AttributeError, TypeError):
            is_asleep = self.ask("/props", None, 10).get("is_sleeping")  # then /slots would wake it
            slots = [] if is_asleep else self.ask("/slots", None, 10, list)
            return any(slot.get("is_processing") for slot in slots), [slot.get("id_task") for slot in slots]
        return False, []

    @cached_property
    def _address(self) -> tuple[str, str | None]:
        """Its own port is better: a request through llama-swap counts as use, and a profile may redirect it."""
        if self.model.proxy and swap_process(self.project):
            return self.model.proxy.rstrip("/"), self.key
        swap = Swap.of(self.project)
        name = swap.name_for(self.model.id)
        if name is None:
            raise Failure(f"The active profile sends requests for {self.model.id!r} elsewhere.", "Deactivate it.")
        return f"{swap.url}/upstream/{quote(name)}", swap.key or self.key

    @property
    def key(self) -> str | None:
        words, env, folder = [], {}, Path()
        with suppress(ValueError):
            words = command_line.split(self.model.cmd)
        with suppress(Failure):
            entry = SwapConfig.of(self.project).entry(self.model.id)
            command = entry.command(filled=True)
            words, env = command.arguments, command.variables
            folder = working_folder(self.project, entry.file) / command.folder
        given = dict(pairwise(words))
        keys = given.get("--api-key", env.get("LLAMA_API_KEY", "")).split(",")
        if file := given.get("--api-key-file"):
            with suppress(Failure):
                keys += [line for line in read_text(folder / file, 1 << 20).split() if not line.startswith("#")]
        return next(filter(None, keys), None)
