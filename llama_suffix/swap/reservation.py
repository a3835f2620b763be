"""Reserves the cards: ask the user, wait until llama-swap is idle, unload its models, and load them again after."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from llama_suffix.core import console, reaper
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import locked
from llama_suffix.core.hints import again
from llama_suffix.core.process import wait_until
from llama_suffix.core.project import Project
from llama_suffix.llama.server import Displaced, interlock
from llama_suffix.swap.config_editor import ConfigFile
from llama_suffix.swap.control import Control
from llama_suffix.swap.restoring import Ledger, TentativeChange, guarded, owed_file

Result = TypeVar("Result")


class Reservation(Ledger):
    """Changes what one llama-swap runs, and first notes what must be put back."""

    interruptions = 0

    def clear(self) -> None:
        if self.control.loaded() and self.control.waits:
            console.note(f"Waiting until llama-swap has been idle for {self.control.settings.idle_seconds:g} s ...")
        self.control.clear(self._owe)

    def _owe(self, unloading: list[str]) -> None:
        if self.owed.models:
            self.owed.update(newcomers=list(dict.fromkeys([*unloading, *self.owed.newcomers])))
        else:
            # A model that may stay is listed too, since loading another can evict it.
            self.owed.update(models=list(dict.fromkeys([*unloading, *self.control.feed.states])))
        console.note(f"Unloading {', '.join(unloading)} ...")

    def change_config(self, files: Sequence[ConfigFile]) -> tuple[list[Path], bool]:
        """Returns the backups, and whether llama-swap reloaded. The change is undone unless `keep` follows."""
        control, is_stopped = self.control, self.control.is_stopped()
        if control.may_reload and not is_stopped:
            self.clear()  # a reload starts new servers before the old ones have ended
            self.owed.update(profile=control.swap.profiles()[0] or self.owed.profile)
        for file in files:
            file.require_untouched()
        changes = [TentativeChange.of(file) for file in files]
        self.owed.update(changes=changes, reload_by=0 if is_stopped else control.reload_deadline())

        def write() -> None:
            for file in files:
                file.write(file.content)

        has_reloaded = control.reloads_after(write)
        self.owed.update(reload_by=0)
        if control.process and control.process.watches_config and not has_reloaded:
            raise Failure("llama-swap did not take the new config, so the old one is put back.", "Read its log.")
        return [each.backup for each in changes], has_reloaded

    def load(self, model: str) -> None:
        self.put_profile_back()
        self.control.settled()  # the preload hook goes first
        console.note(f"Loading {model} ...")
        self.load_model(model)

    def keep(self, renamed: Mapping[str, str] | None = None) -> None:
        models = [(renamed or {}).get(model, model) for model in self.owed.models]
        self.owed.note(changes=[], models=list(dict.fromkeys(models)))

    @contextmanager
    def using_cards(self) -> Iterator[None]:
        """If llama-swap loads a model meanwhile, our servers stop and raise Displaced."""
        try:
            self.take_cards()
            yield
        finally:
            interlock.arm()

    def take_cards(self) -> None:
        self.clear()
        wait_until(lambda: not self._threat(), 1)  # the event of the last unload may still be on its way
        interlock.arm(self._threat, lambda pid: self.owed.update(server=reaper.identify(pid)))

    def _threat(self) -> str | None:
        if self.control.feed.failure:
            return "llama-swap no longer reports which models it has loaded"
        loaded = [model for model in self.control.feed.states if model not in self.control.spared]
        return f"llama-swap began to load {', '.join(loaded)}" if loaded else None


def undisturbed(
    cards: Reservation | None, work: Callable[[], Result], on_void: Callable[[str], None] = lambda reason: None
) -> Result:
    """Run `work`. If llama-swap loads a model meanwhile, discard the result, unload it, and repeat."""
    while True:
        try:
            result = work()
            interlock.look()
            interlock.check()
            return result
        except Displaced as displaced:
            on_void(displaced.cause)
            if not cards or cards.interruptions >= cards.control.settings.max_interruptions:
                raise
            cards.interruptions += 1
            console.warn(f"{displaced.cause} That launch is discarded, and will be repeated.")
            cards.take_cards()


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
                reservation.restore()
            ask(control, plan, yes=yes)
            try:
                yield reservation
            except BaseException as error:
                try:
                    models = ", ".join(reservation.owed.models)
                    reservation.restore()
                    if models and control.is_stopped():
                        error.add_note(f"llama-swap has stopped, so {models} is not loaded.")
                except Failure as failure:  # the first error is the one to raise, and this is printed last
                    error.add_note(f"{failure.cause} {failure.next_step}")
                raise
            reservation.restore()


def ask(control: Control, plan: str, *, yes: bool, command: str = "") -> None:
    loaded = ", ".join(each.id for each in control.loaded()) or "nothing"
    situation = f"llama-swap at {control.swap.url} has {loaded} loaded. {plan}"
    if yes:
        console.note(situation)
    elif not console.confirmed(f"{situation} Go on?"):
        consents = command or again(yes=True)
        raise Failure(f"{situation} That needs your consent; nothing was changed.", f"Run {consents}.")


@contextmanager
def cards_reserved(project: Project, *, yes: bool) -> Iterator[Reservation | None]:
    """Keep llama-swap's models unloaded, if there is a llama-swap."""
    if not project.config.swap.configured:
        yield None
        return
    plan = "This unloads its models whenever it is idle, runs our own server on the cards, and then restores them."
    with reserved(project, plan, yes=yes) as reservation, reservation.using_cards():
        yield reservation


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
        Ledger(control).restore()
    return True
