"""Reserves the cards: ask the user, wait until llama-swap is idle, unload its models, and load them again after."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from llama_suffix.core import console, reaper
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import locked
from llama_suffix.core.project import Project
from llama_suffix.llama.server import Displaced, interlock
from llama_suffix.swap.config_editor import ConfigFile
from llama_suffix.swap.control import Control
from llama_suffix.swap.restoring import (
    Ledger,
    TentativeChange,
    guarded,
    load_model,
    owed_file,
    put_profile_back,
    restore,
)

Result = TypeVar("Result")


class Reservation:
    """Changes what one llama-swap runs, and keeps a ledger of what must be put back."""

    def __init__(self, control: Control) -> None:
        self.control, self.ledger = control, Ledger(control.swap.url)

    def clear(self) -> None:
        if self.control.loaded() and self.control.waits:
            console.note(f"Waiting until llama-swap has been idle for {self.control.settings.idle_seconds:g} s ...")
        self.control.clear(self._owe)

    def _owe(self, unloading: list[str]) -> None:
        owed = self.ledger.owed
        if owed.models:
            self.ledger.note(newcomers=list(dict.fromkeys([*unloading, *owed.newcomers])))
        else:
            # A model that may stay is listed too, since loading another can evict it.
            self.ledger.note(models=list(dict.fromkeys([*unloading, *self.control.feed.states])))
        console.note(f"Unloading {', '.join(unloading)} ...")

    def change_config(self, files: Sequence[ConfigFile]) -> tuple[list[Path], bool]:
        """Returns the backups, and whether llama-swap reloaded. The change is undone unless `keep` follows."""
        control, is_stopped = self.control, self.control.is_stopped()
        if control.may_reload and not is_stopped:
            self.clear()  # a reload starts new servers before the old ones have ended
            self.ledger.note(profile=control.swap.profiles().active or self.ledger.owed.profile)
        for file in files:
            file.require_untouched()
        changes = [TentativeChange.of(file) for file in files]
        self.ledger.note(changes=changes, reload_by=0 if is_stopped else control.reload_deadline())

        def write() -> None:
            for file in files:
                file.write(file.content)

        has_reloaded = control.reloads_after(write)
        self.ledger.note(reload_by=0)
        if control.process and control.process.watches_config and not has_reloaded:
            raise Failure("llama-swap did not take the new config, so the old one is put back.", "Read its log.")
        return [each.backup for each in changes], has_reloaded

    def load(self, model: str) -> None:
        put_profile_back(self.control, self.ledger)
        self.control.settled()  # the preload hook goes first
        console.note(f"Loading {model} ...")
        load_model(self.control, self.ledger, model)

    def keep(self, renamed: Mapping[str, str] | None = None) -> None:
        models = [(renamed or {}).get(model, model) for model in self.ledger.owed.models]
        self.ledger.note(changes=[], models=list(dict.fromkeys(models)))


class ReservedCards:
    """Watches that llama-swap loads nothing while our server uses the cards."""

    def __init__(self, reservation: Reservation | None = None) -> None:
        self._reservation = reservation
        self._interruptions = 0
        self._looking = threading.Lock()

    def undisturbed(self, work: Callable[[], Result], on_void: Callable[[str], None] = lambda reason: None) -> Result:
        """Run `work`. If llama-swap loads a model meanwhile, discard the result, unload it, and repeat."""
        while True:
            try:
                result = work()
                self.look()
                interlock.check()
                return result
            except Displaced as displaced:
                on_void(displaced.cause)
                self._interruptions += 1
                if not self._reservation or self._interruptions > self._reservation.control.settings.max_interruptions:
                    raise
                console.warn(f"{displaced.cause} That launch is discarded, and will be repeated.")
                self._reservation.clear()
                self._start_afresh()

    def look(self) -> None:
        if self._reservation:
            with self._looking:
                feed, spared = self._reservation.control.feed, self._reservation.control.spared
                if feed.failure:
                    interlock.trip("llama-swap no longer reports which models it has loaded")
                elif loaded := [model for model in feed.states if model not in spared]:
                    interlock.trip(f"llama-swap began to load {', '.join(loaded)}")

    def _start_afresh(self) -> None:
        """The event of the last unload may still be on its way."""
        if self._reservation:
            self._reservation.control.await_clear_feed()
        with self._looking:
            interlock.reset()
        self.look()

    @contextmanager
    def watched(self) -> Iterator["ReservedCards"]:
        if reservation := self._reservation:
            reservation.clear()
            reservation.control.feed.on_change = self.look
            interlock.on_start = lambda pid: reservation.ledger.note(server=reaper.identify(pid))
        try:
            self._start_afresh()
            yield self
        finally:
            with self._looking:
                self._reservation, interlock.on_start = None, lambda pid: None
                interlock.reset()


@contextmanager
def reserved(
    project: Project, plan: str, *, yes: bool, stops_all: bool = False, is_urgent: bool = False, waits: bool = True
) -> Iterator[Reservation]:
    """Ask the user before the block, and put everything back after it, whatever happens.

    What `is_urgent` goes ahead although an earlier command's models cannot be loaded; they stay owed.
    """
    control = Control(project, [] if stops_all else project.config.swap.keep_loaded, waits=waits)
    file = owed_file(control.swap.url)
    with locked(file.with_suffix(".lock"), "llama-swap"), control.feed.followed():
        reservation = Reservation(control)
        with guarded(project.root, file):
            if not is_urgent:
                restore(control, reservation.ledger)
            ask(control, plan, yes=yes)
            try:
                yield reservation
            except BaseException:
                try:
                    restore(control, reservation.ledger)
                except Failure as failure:  # the first error is the one to raise
                    console.warn(f"{failure.cause} {failure.next_step}")
                raise
            restore(control, reservation.ledger)


def ask(control: Control, plan: str, *, yes: bool) -> None:
    loaded = ", ".join(each.id for each in control.loaded()) or "nothing"
    situation = f"llama-swap at {control.swap.url} has {loaded} loaded. {plan}"
    if yes:
        console.note(situation)
    elif not console.confirmed(f"{situation} Go on?"):
        raise Failure(f"{situation} That needs your consent; nothing was changed.", "Run it again with --yes.")


@contextmanager
def cards_reserved(project: Project, *, yes: bool) -> Iterator[ReservedCards]:
    """Keep llama-swap's models unloaded. If it loads one meanwhile, our servers stop and raise Displaced."""
    if not project.config.swap.configured:
        yield ReservedCards()
        return
    plan = "This unloads its models whenever it is idle, runs our own server on the cards, and then restores them."
    with reserved(project, plan, yes=yes) as reservation, ReservedCards(reservation).watched() as cards:
        yield cards


def ask_before_sending_to(project: Project, url: str, *, yes: bool) -> None:
    """Any request to one of llama-swap's /upstream/ addresses loads that model."""
    if project.config.swap.configured and "/upstream/" in url:
        plan = "Measuring makes it load the model in --url in place of any other, and that one stays loaded."
        ask(Control(project, []), plan, yes=yes)


def restore_after_kill(project: Project) -> bool:
    """Put back what a killed command left, and say whether there was any. The user has already agreed."""
    url = project.config.swap.url
    if not url or not owed_file(url).exists():
        return False
    control = Control(project, [])
    with locked(owed_file(url).with_suffix(".lock"), "llama-swap"), control.feed.followed():
        restore(control, Ledger(url))
    return True
