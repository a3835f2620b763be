"""llama-swap's own process and the servers of its models, looked at without making it load anything."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import psutil
import requests

from llama_suffix.core import command_line
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.core.reading import read_text
from llama_suffix.llama.server import direct_session
from llama_suffix.swap.api import Running, Swap
from llama_suffix.swap.config import SwapConfig


@dataclass(frozen=True)
class SwapProcess:
    handle: psutil.Process
    folder: Path
    watches_config: bool


def swap_process(project: Project) -> SwapProcess | None:
    address = urlsplit(project.config.swap.url or "")
    with suppress(psutil.Error):
        own = {"localhost", *(each.address for card in psutil.net_if_addrs().values() for each in card)}
        for each in psutil.net_connections("tcp") if address.hostname in own else []:
            if each.status == psutil.CONN_LISTEN and each.pid and each.laddr[1:] == (address.port,):
                process = psutil.Process(each.pid)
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
class ModelServer:
    project: Project
    model: Running

    def ask(self, route: str, body: dict[str, Any] | None = None, timeout: float = 10) -> Any:
        """Raises a Failure unless it answers with JSON."""
        url, key = self._address
        try:
            with direct_session(key) as session:
                response = session.request("GET" if body is None else "POST", url + route, json=body, timeout=timeout)
                if response.ok:
                    return response.json()
                what = f"answered {route} with {response.status_code}"
        except (requests.RequestException, ValueError) as error:
            what = f"gave no proper answer to {route} ({type(error).__name__})"
        raise Failure(f"The server of {self.model.id!r} {what}.", "Read its log in llama-swap.")

    def activity(self) -> tuple[bool, list[object]]:
        """Whether it works on a request, and a value that changes with each. Another program counts as idle."""
        with suppress(Failure, AttributeError, TypeError):
            slots = [] if self.ask("/props").get("is_sleeping") else self.ask("/slots")  # which would wake it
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
