"""The steps that llama-swap is taken through: become idle, unload, reload its config, and load."""

import time
from collections.abc import Callable
from contextlib import nullcontext, suppress

import psutil

from llama_suffix.core import reaper
from llama_suffix.core.errors import Failure
from llama_suffix.core.process import wait_until
from llama_suffix.core.project import Project
from llama_suffix.swap.api import READY, Feed, Running, Swap, SwapUnreachable
from llama_suffix.swap.processes import ModelServer, swap_process

_PAUSE_SECONDS = 0.05
_FIRST_REPORT_SECONDS = 15
_RETRY_SECONDS = (1, 3)


class Evicted(Failure):
    """A model started and answered, and then had to make room for another."""


class Control:
    """Its feed must be followed."""

    def __init__(self, project: Project, spared: list[str], *, waits: bool = True) -> None:
        self.project, self.settings, self.spared = project, project.config.swap, spared
        self.waits = waits  # for requests to end
        self.swap = Swap.of(project)
        self.feed = Feed(self.swap, spared)
        self.process = swap_process(project)

    def is_stopped(self) -> bool:
        return self._listed() is None

    def running(self) -> list[Running]:
        return self._listed() or []

    def _listed(self) -> list[Running] | None:
        with suppress(SwapUnreachable) if self.settings.allow_stopped else nullcontext():
            return self.swap.running()
        return None

    def ready_servers(self) -> dict[str, ModelServer]:
        return {each.id: ModelServer(self.project, each) for each in self.loaded() if each.state == READY}

    def loaded(self) -> list[Running]:
        """Those that are in our way."""
        return [each for each in self.running() if each.id not in self.spared]

    def known_models(self) -> set[str]:
        wait_until(lambda: not self.feed.failure, 2)  # it may be a moment behind a llama-swap that answers again
        self._await_feed(lambda: self.feed.streams > 0)
        return set(self.feed.models)

    def settled(self) -> dict[str, str]:
        """The state of each model that has a process, once none is starting or stopping."""
        deadline = self.deadline()
        while True:
            states = {each.id: each.state for each in self.running()}
            if set(states.values()) <= {READY} or time.monotonic() > deadline:
                return states
            wait_until(lambda: self.feed.states != states, 1)  # noqa: B023
            time.sleep(_PAUSE_SECONDS)

    def wait_until_idle(self, deadline: float) -> list[Running]:
        """Returns the models that are in our way."""
        while (loaded := self.loaded()) and self.waits:
            self._await_feed(lambda: self.feed.knows_traffic)
            servers = [ModelServer(self.project, each) for each in loaded if each.state == READY]
            # llama-swap counts only the routes that it knows, so each server is asked as well.
            before, idle = [server.activity() for server in servers], self.settings.idle_seconds
            time.sleep(idle)
            wait_until(lambda: self.feed.quiet_seconds >= self.settings.idle_seconds, deadline - time.monotonic())
            is_calm = len(servers) == len(loaded) and not any(busy for busy, _ in before)
            is_calm = is_calm and before == [server.activity() for server in servers] and self.loaded() == loaded
            if is_calm and self.feed.quiet_seconds >= idle:
                break
            self._check(deadline, "did not become idle")
        return loaded

    def clear(self, announce: Callable[[list[str]], None]) -> None:
        """Unload what is in our way. Traffic may load a model again before the last one is gone."""
        deadline = self.deadline()
        while models := [each.id for each in self.wait_until_idle(deadline)]:
            announce(models)
            for model in models:
                self.swap.unload(model, self.settings.wait_seconds)
            if self.loaded():
                self._check(deadline, "did not unload its models")

    @property
    def may_reload(self) -> bool:
        return self.process is None or self.process.watches_config

    def unload_for_reload(self) -> None:
        """What a failed change has loaded gets no long wait, since the old entry is owed."""
        for each in self.running() if self.may_reload else []:
            wait_until(lambda: not self.feed.asked_for, self.settings.idle_seconds)
            self.swap.unload(each.id, self.settings.wait_seconds)

    def reload_deadline(self) -> float:
        return time.time() + self.settings.reload_seconds if self.may_reload else 0

    def reloads_after(self, change: Callable[[], object]) -> bool:
        """Change the config, and say whether llama-swap was seen to reload in its time."""
        with suppress(Failure):
            self._await_feed(lambda: self.feed.streams > 0 or self.is_stopped())
        streams = self.feed.streams
        change()
        return bool(streams) and self.await_reload(streams, self.reload_deadline(), is_due=True)

    def await_reload(self, streams: int, deadline: float, *, is_due: bool = False) -> bool:
        """A reload ends the event stream. It also forgets the old servers, which may take longer to exit."""
        if not streams:
            self._await_feed(lambda: self.feed.streams > 0)
        lasting, old = self._children(), set[psutil.Process]()
        while self.feed.streams <= max(streams, 1):
            if time.time() > deadline:
                return False
            if self.feed.states and self.feed.knows_traffic:
                old |= self._children() - lasting
                # A request has started a model since the unload. The reload would start a second one beside it.
                for model in list(self.feed.states) if is_due and self.process and self.feed.streams == streams else []:
                    with suppress(Failure):
                        self.swap.unload(model, self.settings.wait_seconds)
            time.sleep(_PAUSE_SECONDS)
        wait_until(lambda: not any(map(reaper.is_alive, old)), self.settings.reload_seconds)
        return True

    def load(self, model: str, name: str) -> None:
        """Only /running tells: a model may answer 404 at /health, and llama-swap ignores some paths."""
        self._spare_uncounted_requests()
        failure = Failure(f"llama-swap ignored the request to load {model}.")
        # It refuses for a moment while it reloads, and a card frees its memory a little late.
        for delay in (0, *_RETRY_SECONDS):
            time.sleep(delay)
            has_answered = False
            try:
                has_answered = self.swap.load(name, self.settings.wait_seconds)
            except Failure as refusal:
                failure = failure if isinstance(failure, Evicted) else refusal
            if (running := self.settled()).get(model) == READY:
                return
            if has_answered and running:
                failure = Evicted(f"Requests for {', '.join(running)} keep taking the place of {model}.")
        raise failure

    def deadline(self) -> float:
        return time.monotonic() + self.settings.wait_seconds

    def _spare_uncounted_requests(self) -> None:
        """Before it evicts a model, llama-swap waits only for the requests that it counts."""
        deadline = time.monotonic() + self.settings.idle_seconds
        for server in self.ready_servers().values():
            while time.monotonic() < deadline and server.model.id not in self.feed.asked_for and server.activity()[0]:
                time.sleep(0.5)

    def _children(self) -> set[psutil.Process]:
        with suppress(psutil.Error):
            return set(self.process.handle.children(recursive=True)) if self.process else set()
        return set()

    def _await_feed(self, has_told: Callable[[], bool]) -> None:
        limit = min(_FIRST_REPORT_SECONDS, max(1, self.settings.wait_seconds))
        if not wait_until(lambda: has_told() or bool(self.feed.failure), limit) or not has_told():
            raise self.feed.failure or Failure(
                f"llama-swap at {self.swap.url} does not report requests in flight, so unloading might cut one off.",
                "Update llama-swap, or unload its models yourself first.",
            )

    def _check(self, deadline: float, what: str) -> None:
        if time.monotonic() > deadline:
            raise Failure(
                f"llama-swap {what} within {self.settings.wait_seconds:g} s.",
                "Try again when it is quiet, or raise swap.wait_seconds.",
            )
