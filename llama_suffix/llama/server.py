"""A llama-server on loopback, for the length of a `with` block, and the devices that its log names."""

import re
import socket
import subprocess
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import requests
from pydantic import ValidationError

from llama_suffix.core import process, reaper
from llama_suffix.core.errors import Failure
from llama_suffix.llama.environment import Wrapper, inherited_environment

LOOPBACK = "127.0.0.1"
REFUSED_A_FLAG = "it refused a flag"

_KNOWN_CAUSES = {
    r"couldn't bind HTTP server socket": ("its port is in use", "Run the command again, for another port."),
    r"out of (\w+ )?memory|OUT_OF_\w*(MEMORY|RESOURCES)|failed to allocate|unable to allocate|bad_alloc": (
        "it ran out of memory",
        "Lower -c, or stop what else is using the memory.",
    ),
    r"error: invalid argument|error while handling argument": (REFUSED_A_FLAG, "Correct the flags."),
    r"error loading model|failed to load model": (
        "it could not load the model",
        "Check that the model is a whole GGUF file which this build supports.",
    ),
}
_SIGKILL = -9
_USING = re.compile(r"using device (\S+) \((.*)\) \([^()]*\) - \d+ MiB free")
# `-sm tensor` uses one device, named `Meta()`, and lists its cards before. With `-dev` they have no description.
_IN_TENSOR_SPLIT = re.compile(r": - device \d+: (\S+)(?: \((.*)\))?")
_OFFLOADED = re.compile(r"offloaded (\d+)/\d+ layers to GPU")
_SYCL_ROW = re.compile(r"\|\s*(\d+)\|\s*\[(?:ext_oneapi_)?(\w+):(\w+):\d+\]\|")
_NOT_LEVEL_ZERO = re.compile(r"SYCL GPU device (\d+) does not use Level Zero backend")
Body = Mapping[str, Any] | None
_OnStart = Callable[[int], None]

CPU = "cpu"
LEVEL_ZERO = "level_zero"
OPENCL = "opencl"


class ServerFailure(Failure):
    """The server crashed, hung or answered wrongly. The cause ends with the tail of its log."""

    def __init__(self, what: str, log: Path) -> None:
        self.log_text = log.read_text(encoding="utf-8", errors="replace")
        signs = (sign for sign in _KNOWN_CAUSES if re.search(sign, process.tail(self.log_text, 60), re.IGNORECASE))
        self.why, advice = _KNOWN_CAUSES.get(next(signs, ""), ("", ""))
        self.summary = f"llama-server {what}: {self.why}" if self.why else f"llama-server {what}"
        end = process.tail(self.log_text) or "  (it is empty)"
        super().__init__(f"{self.summary}. Its log ends:\n{end}", f"{advice} Read {log}.".lstrip())


class Displaced(Failure):
    """Our server was stopped because llama-swap needs the cards."""


class Interlock:
    """Lets a watching thread stop every server of this process, and keep new ones from starting."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._children: set[subprocess.Popen[bytes]] = set()
        self.arm()

    def arm(self, threat: Callable[[], str | None] = lambda: None, on_start: _OnStart = lambda pid: None) -> None:
        """Forget any earlier stop. From now on, `threat` tells whether our servers must stop, and why."""
        with self._lock:
            self._threat, self._on_start = threat, on_start
            self._reason: str | None = threat()

    def look(self) -> None:
        with self._lock:
            if reason := self._threat():
                self._reason = reason
                for child in self._children:
                    reaper.kill_tree(child.pid)

    def check(self) -> None:
        if self._reason:
            raise Displaced(f"{self._reason}, so our server was stopped.", "Run the command again when it is quiet.")

    @contextmanager
    def covering(self, child: "subprocess.Popen[bytes]") -> Iterator[None]:
        with self._lock:
            self.check()
            self._children.add(child)
        try:
            self._on_start(child.pid)
            yield
        finally:
            with self._lock:
                self._children.remove(child)


interlock = Interlock()


class Endpoint(ABC):
    """The routes of a llama-server, whoever started it."""

    @abstractmethod
    def send(self, route: str, body: Body, timeout: float) -> requests.Response:
        """A POST if there is a body."""

    @abstractmethod
    def failure(self, what: str, reply: str = "") -> Failure: ...

    def ask(self, route: str, body: Body = None, timeout: float = 600, read: Callable[[Any], Any] = dict) -> Any:
        """What `read` makes of the reply. If it cannot, the server is at fault."""
        if not (response := self.send(route, body, timeout)).ok:
            raise self.failure(f"answered {route} with {response.status_code}", response.text)
        try:
            return read(response.json())
        except ValidationError as error:
            fault = f"{'.'.join(map(str, error.errors()[0]['loc']))}: {error.errors()[0]['msg']}"
            raise self.failure(f"sent a malformed reply to {route} ({fault})") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self.failure(f"sent a malformed reply to {route}", response.text) from None

    def tokenize_chat(self, chat: Body, timeout: float) -> list[int]:
        text = self.ask("/apply-template", chat, timeout, itemgetter("prompt"))
        body = {"content": text, "add_special": True}
        return list(self.ask("/tokenize", body, timeout, lambda reply: [int(token) for token in reply["tokens"]]))


@dataclass(frozen=True)
class Server(Endpoint):
    url: str
    log: Path
    child: "subprocess.Popen[bytes]"
    session: requests.Session

    def log_text(self) -> str:
        return self.log.read_text(encoding="utf-8", errors="replace")

    def failure(self, what: str, reply: str = "") -> ServerFailure:
        interlock.check()  # a server that we stopped is not at fault
        return ServerFailure(f"{what}: {reply[:300]}" if reply else what, self.log)

    def send(self, route: str, body: Body = None, timeout: float = 60) -> requests.Response:
        # If our server has ended, an answer on its port would come from another program.
        if self.child.poll() is not None:
            raise self.failure(f"{self._fate()} before {route}")
        try:
            return self.session.request("GET" if body is None else "POST", self.url + route, json=body, timeout=timeout)
        except requests.Timeout:
            raise self.failure(f"did not answer {route} within {timeout:g} s") from None
        except requests.RequestException:
            process.wait_until(lambda: self.child.poll() is not None, 2)
            raise self.failure(f"{self._fate()} during {route}") from None

    def has_page(self, route: str) -> bool:
        return (response := self.send(route)).ok and "html" in response.headers.get("Content-Type", "")

    def _fate(self) -> str:
        code = self.child.returncode
        if code == _SIGKILL:
            return "was killed, as the system does when it runs out of memory,"
        return "dropped the connection" if code is None else f"exited with {code}"

    def wait_until_ready(self, timeout: float) -> None:
        if not process.wait_until(lambda: self.child.poll() is not None or self._is_healthy(), timeout):
            raise self.failure(f"was not ready within {timeout:g} s")
        if self.child.returncode is not None:
            # A server that exits at once may lose the end of its log, so this cause is checked and not only read.
            where = " on a port that another program holds" if self._port_answers() else ""
            raise self.failure(f"{self._fate()} while starting{where}")

    def _is_healthy(self) -> bool:
        with suppress(requests.RequestException):
            return self.session.get(f"{self.url}/health", timeout=2).ok
        return False

    def _port_answers(self) -> bool:
        with suppress(OSError), socket.create_connection((LOOPBACK, int(self.url.rpartition(":")[2])), timeout=1):
            return True
        return False


def direct_session(key: str | None = None) -> requests.Session:
    """It ignores the variables that name a proxy, which must see neither a key nor loopback traffic."""
    session = requests.Session()
    session.trust_env = False
    session.headers.update({"Authorization": f"Bearer {key}"} if key else {})
    return session


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


@contextmanager
def serve(
    binary: Path,
    model: Path,
    flags: Sequence[str],
    log: Path,
    *,
    env: process.Env | None = None,
    cwd: Path | None = None,
    wrapper: Wrapper | None = None,
    startup_timeout: float = 300,
) -> Iterator[Server]:
    """Start `binary` and wait until it is ready. `env` is the whole environment."""
    interlock.check()
    port = free_port()
    # The last --host wins, so no flag can move the server off loopback.
    argv = (wrapper or Wrapper()).around(binary, ["-m", str(model), *flags, "--host", LOOPBACK, "--port", str(port)])
    log.parent.mkdir(parents=True, exist_ok=True)
    with (
        log.open("wb") as stream,
        direct_session() as session,
        process.spawn(argv, cwd=cwd, env=inherited_environment() if env is None else env, stdout=stream) as child,
        interlock.covering(child),
    ):
        server = Server(f"http://{LOOPBACK}:{port}", log, child, session)
        server.wait_until_ready(startup_timeout)
        yield server


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    backend: str


@dataclass(frozen=True)
class Devices:
    """The devices that hold the model's layers; none means the CPU."""

    devices: tuple[Device, ...] = ()

    @property
    def backend(self) -> str:
        """`cpu`, `level_zero`, `opencl`, `cuda`, `vulkan` and so on; a mix is joined with `+`."""
        return "+".join(sorted({device.backend for device in self.devices})) or CPU

    def __str__(self) -> str:
        names = ", ".join(f"{device.name} {device.description}".strip() for device in self.devices)
        return f"{self.backend} ({names})" if names else self.backend


def parse_devices(log_text: str) -> Devices:
    # A device is announced even with -ngl 0, when it gets no layer.
    if not any(int(count) for count in _OFFLOADED.findall(log_text)):
        return Devices()
    announced = [*_IN_TENSOR_SPLIT.findall(log_text), *_USING.findall(log_text)]
    used = {name: description for name, description in announced if not name.startswith("Meta(")}
    # Under the default `--fit on` ggml-sycl's table is not logged, but its warning about any other back end is.
    sycl = {name: LEVEL_ZERO for name in used if name.startswith("SYCL")}
    sycl |= {f"SYCL{index}": OPENCL for index in _NOT_LEVEL_ZERO.findall(log_text)}
    for index, backend, kind in _SYCL_ROW.findall(log_text):
        sycl[f"SYCL{index}"] = CPU if kind == CPU else backend
    return Devices(
        tuple(
            Device(name, description.strip(), sycl.get(name, name.rstrip("0123456789").lower()))
            for name, description in used.items()
        )
    )
