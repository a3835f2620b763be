"""A llama-server on loopback, for the length of a `with` block."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests

from llama_suffix import process
from llama_suffix.errors import Failure

LOOPBACK = "127.0.0.1"


class ServerFailure(Failure):
    """The server crashed, hung or answered wrongly. The cause ends with the tail of its log."""

    def __init__(self, what: str, log: Path) -> None:
        self.log_text = log.read_text(encoding="utf-8", errors="replace")
        super().__init__(f"llama-server {what}. Its log ends:\n{process.tail(self.log_text)}", f"Read {log}.")


@dataclass(frozen=True)
class Server:
    url: str
    log: Path
    child: "subprocess.Popen[bytes]"
    session: requests.Session

    def log_text(self) -> str:
        return self.log.read_text(encoding="utf-8", errors="replace")

    def post(self, route: str, body: Mapping[str, Any], timeout: float = 600) -> dict[str, Any]:
        try:
            response = self.session.post(self.url + route, json=body, timeout=timeout)
        except requests.Timeout:
            raise ServerFailure(f"did not answer {route} within {timeout:g} s", self.log) from None
        except requests.RequestException:
            with suppress(subprocess.TimeoutExpired):
                self.child.wait(2)
            code = self.child.returncode
            fate = "dropped the connection" if code is None else f"exited with {code}"
            raise ServerFailure(f"{fate} during {route}", self.log) from None
        if not response.ok:
            raise ServerFailure(f"answered {route} with {response.status_code}: {response.text[:300]}", self.log)
        with suppress(ValueError):
            if isinstance(reply := response.json(), dict):
                return reply
        raise ServerFailure(f"sent a malformed reply to {route}: {response.text[:300]!r}", self.log)

    def wait_until_ready(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self.child.poll() is None:
            with suppress(requests.RequestException):
                if self.session.get(f"{self.url}/health", timeout=2).ok:
                    return
            if time.monotonic() > deadline:
                raise ServerFailure(f"was not ready within {timeout:g} s", self.log)
            time.sleep(0.05)
        raise ServerFailure(f"exited with {self.child.returncode} while starting", self.log)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def inherited_environment() -> dict[str, str]:
    """Our environment without the variables that would act as hidden server flags."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_ARG_", "LLAMA_API_KEY"))}


@contextmanager
def serve(
    binary: Path,
    model: Path,
    flags: Sequence[str],
    log: Path,
    *,
    env: process.Env | None = None,
    startup_timeout: float = 300,
) -> Iterator[Server]:
    """Start `binary` and wait until it is ready. `env` is the whole environment."""
    port = free_port()
    # The last --host wins, so no flag can move the server off loopback.
    argv: process.Argv = [binary, "-m", model, *flags, "--host", LOOPBACK, "--port", str(port)]
    log.parent.mkdir(parents=True, exist_ok=True)
    with (
        log.open("wb") as stream,
        requests.Session() as session,
        process.spawn(argv, env=inherited_environment() if env is None else env, stdout=stream) as child,
    ):
        session.trust_env = False  # a proxy must not see loopback traffic
        server = Server(f"http://{LOOPBACK}:{port}", log, child, session)
        server.wait_until_ready(startup_timeout)
        yield server
