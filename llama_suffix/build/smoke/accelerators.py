"""The smoke test's device checks: a stage must run on the cards that it was built for."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_suffix.build.smoke import batches
from llama_suffix.build.smoke.generation import smoke_test
from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import scratch_folder
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.core.project import Project
from llama_suffix.host import cards
from llama_suffix.llama.devices import CPU, Devices
from llama_suffix.llama.environment import bare_environment
from llama_suffix.llama.server import ServerFailure
from llama_suffix.llama.server_files import SERVER
from llama_suffix.setups.card_variables import card_environment, sycl_backend_wanted
from llama_suffix.swap.reservation import cards_reserved

_BACK_END = re.compile(r"(?:lib)?ggml-(?!base|cpu|rpc|blas|zendnn)(\w+)\.(?:dll|so)", re.IGNORECASE)
_MAKERS = {"sycl": ("Intel card", {cards.INTEL}), "cuda": ("NVIDIA card", {cards.NVIDIA})}
_ANY_MAKER = ("graphics card", {cards.INTEL, cards.NVIDIA, cards.AMD})
_WHAT_TO_DO = (
    f"Run `{PROGRAM} doctor`, and update the card's driver. "
    f"`{PROGRAM} build --no-cards` stages the server without testing the cards, so that you can look into it."
)


class NoCard(Exception):
    """What the server did on a machine with no card for it."""


@dataclass(frozen=True)
class Accelerator:
    """A back end that runs on cards, such as sycl or cuda."""

    name: str

    @property
    def card(self) -> str:
        return _MAKERS.get(self.name, _ANY_MAKER)[0]

    @property
    def is_fitted(self) -> bool:
        """The system is asked, since a broken run-time also sees no card. If it will not say, assume one."""
        vendors = cards.vendors()
        return vendors is None or bool(vendors & _MAKERS.get(self.name, _ANY_MAKER)[1])

    def require_in_use(self, project: Project, devices: Devices, *, fitted: bool) -> None:
        if devices.backend == CPU and not fitted:
            raise NoCard("The server ran on the CPU.")
        wanted = sycl_backend_wanted(project) if self.name == "sycl" else self.name
        if devices.backend == CPU or (self.name == "sycl" and devices.backend != wanted):
            raise Failure(f"The server fell back to {devices}, though {wanted} cards were asked for.", _WHAT_TO_DO)


def accelerator_in(folder: Path) -> Accelerator | None:
    """Told from the files and not from the profile, since a graft or an extra option may bring any back end."""
    names = [found[1].lower() for path in sorted(folder.iterdir()) if (found := _BACK_END.fullmatch(path.name))]
    return Accelerator("sycl" if "sycl" in names else names[0]) if names else None


def prove(
    project: Project, folder: Path, logs: Path, *, patched: bool, use_cards: bool, yes: bool, has_checker: bool = True
) -> dict[str, Any]:
    """Smoke-test a stage. In the result, `unproven` says what could not be shown, and why.

    `has_checker` is false for a stage of the first release, which had no program to compare a card with the CPU.
    """
    accelerator = accelerator_in(folder)
    if accelerator is None:
        return smoke_test(folder / SERVER, logs, patched=patched, exact=True)
    cause = "The build was told not to use the cards (--no-cards)."
    if use_cards:
        try:
            result = _on_cards(project, accelerator, folder, logs, patched=patched, yes=yes)
            return result if result["batches"] or not has_checker else result | {"unproven": batches.NOT_COMPARED}
        except NoCard as outcome:
            cause = f"This machine has no {accelerator.card}. {outcome}"
    with _without_accelerators(folder, logs) as copy:
        result = smoke_test(copy / SERVER, logs / "cpu", patched=patched, exact=True)
    return result | {
        "unproven": f"The {accelerator.name} back end has not run. {cause}",
        "cards_skipped": not use_cards,
    }


def _on_cards(
    project: Project, accelerator: Accelerator, folder: Path, logs: Path, *, patched: bool, yes: bool
) -> dict[str, Any]:
    fitted = accelerator.is_fitted
    started: list[Devices] = []

    def check(devices: Devices) -> None:
        started.append(devices)
        accelerator.require_in_use(project, devices, fitted=fitted)

    def run() -> dict[str, Any]:
        env = card_environment(project)
        result = smoke_test(folder / SERVER, logs, patched=patched, exact=False, env=env, check_devices=check)
        return result | {"batches": batches.compare_with_cpu(folder, logs, bare_environment(env))}

    with cards_reserved(project, yes=yes) as reserved_cards:
        if fitted:
            console.note("A card's first request compiles kernels, which takes a while.")
        try:
            return reserved_cards.undisturbed(run, lambda _: None)
        except ServerFailure as failure:
            if started:
                raise
            if fitted:
                raise Failure(failure.cause, f"{failure.next_step} {_WHAT_TO_DO}") from None
            reason = re.search(r"what\(\): +(.*)", failure.log_text)
            raise NoCard(f"{failure.summary}: {reason[1].strip()}" if reason else f"{failure.summary}.") from None


@contextmanager
def _without_accelerators(folder: Path, scratch: Path) -> Iterator[Path]:
    """The same server with the CPU back end alone: it opens every back end that lies beside it, whatever its flags."""
    scratch.mkdir(parents=True, exist_ok=True)
    with scratch_folder(scratch) as copy:
        for path in folder.iterdir():
            if path.is_file() and not _BACK_END.fullmatch(path.name):
                try:
                    os.link(path, copy / path.name)
                except OSError:
                    shutil.copy(path, copy)
        yield copy
