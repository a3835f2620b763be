"""The smoke test: a stage must generate tokens, on the cards that it was built for, before it gets its name.

`--version` would not do, since it also works on binaries that cannot generate.
"""

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from llama_suffix.build import batches, stage
from llama_suffix.core import console, process
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.files import temporary
from llama_suffix.core.hints import given, typed
from llama_suffix.core.project import Project
from llama_suffix.llama.environment import bare_environment
from llama_suffix.llama.server import CPU, Devices, Server, ServerFailure, parse_devices, serve
from llama_suffix.llama.server_files import SERVER
from llama_suffix.llama.tiny_model import tiny_model
from llama_suffix.setups import card_environment, sycl_backend_wanted
from llama_suffix.swap.reservation import cards_reserved, undisturbed
from llama_suffix.toolchain import libraries

_PROMPT = [1, 300, 400, 500]
_TOKENS = 96
# Two threads suit so small a model, and the drafters' statistics are logged from level 4.
# Fitting would load the model once in silence, and ggml-sycl lists its devices only the first time.
_FLAGS = ("-c", "2048", "-np", "1", "-t", "2", "-lv", "4", "--fit", "off")
_SPEC_TYPES = ("suffix", "suffix,draft-mtp")
_LOG_LAG_SECONDS = 5

_BACK_END = re.compile(r"(?:lib)?ggml-(?!base|cpu|rpc|blas|zendnn)(\w+)\.(?:dll|so)", re.IGNORECASE)
INTEL, NVIDIA, AMD = "8086", "10de", "1002"
_DISPLAY_CLASS = "0x03"
_MAKERS = {"sycl": ("Intel card", {INTEL}), "cuda": ("NVIDIA card", {NVIDIA})}
_ANY_MAKER = ("graphics card", {INTEL, NVIDIA, AMD})
_Check = Callable[[Devices], None]


class _NoCard(Failure):
    """The server could not use a card, and the machine has none for it."""


def smoke_test(
    binary: Path, logs: Path, *, patched: bool, env: process.Env | None = None, check: _Check | None = None
) -> dict[str, Any]:
    """What the manifest records. On the CPU, the greedy tokens must be plain decoding's."""
    # ggml also loads back ends from the current folder.
    start = partial(serve, binary, tiny_model(), env=bare_environment(env), cwd=binary.parent)
    with start(_FLAGS, logs / "smoke-plain.log") as server:
        devices = _devices_in_use(server)
        if check:
            check(devices)
        has_web_ui = server.has_page("/")
        # The model's own text in the prompt gives the drafter something to find again.
        prompt = [*_PROMPT, *_generate(server, _PROMPT)[0], *_PROMPT[1:]]
        plain, _ = _generate(server, prompt)
    drafters = {}
    for spec_type in _SPEC_TYPES if patched else ():
        flags = (*_FLAGS, "--spec-type", spec_type, "--spec-suffix-policy", "fixed")
        with start(flags, logs / f"smoke-{spec_type.replace(',', '-')}.log") as server:
            tokens, drafted = _generate(server, prompt)
            accepted = _accepted_suffix_tokens(server)
        if not accepted:
            raise ServerFailure(f"accepted no suffix draft with --spec-type {spec_type}", server.log)
        if devices.backend == CPU and tokens != plain:
            at = next(n for n, pair in enumerate(zip(tokens, plain, strict=True)) if pair[0] != pair[1])
            raise Failure(
                f"With --spec-type {spec_type}, greedy token {at} differs from plain decoding's.", f"Read {server.log}."
            )
        drafters[spec_type] = {"drafted": drafted, "suffix_accepted": accepted, "same_tokens": tokens == plain}
    return {"tokens": _TOKENS, "drafters": drafters, "web_ui": has_web_ui, "backend": devices.backend} | asdict(devices)


def _devices_in_use(server: Server) -> Devices:
    """The log is written by a thread of its own, which may lag behind the server's answers."""
    process.wait_until(lambda: "model loaded" in server.log_text(), _LOG_LAG_SECONDS)
    return parse_devices(server.log_text())


def _generate(server: Server, prompt: list[int]) -> tuple[list[int], int]:
    """The tokens, and how many were drafted."""
    request = {"n_predict": _TOKENS, "temperature": 0, "ignore_eos": True, "cache_prompt": False, "return_tokens": True}
    reply = server.ask("/completion", {"prompt": prompt, **request})
    tokens = reply.get("tokens", [])
    if len(tokens) != _TOKENS:
        raise ServerFailure(f"generated {len(tokens)} tokens, not {_TOKENS}", server.log)
    return tokens, reply.get("timings", {}).get("draft_n", 0)


def _accepted_suffix_tokens(server: Server) -> int:
    """From the log, since a reply's timings add MTP's drafts to ours. A later request flushes the earlier lines."""
    server.ask("/completion", {"prompt": _PROMPT, "n_predict": 1})
    counts = re.findall(r"statistics +suffix:.*#acc tokens = +(\d+)", server.log_text())
    return int(counts[0]) if counts else 0


def accelerator_in(folder: Path) -> str | None:
    """The back end for cards, such as sycl. Its file tells, since a graft or an extra option may bring any."""
    names = [found[1].lower() for path in sorted(folder.iterdir()) if (found := _BACK_END.fullmatch(path.name))]
    return "sycl" if "sycl" in names else next(iter(names), None)


def card_vendors() -> set[str] | None:
    """The PCI vendor ids that the system lists, whatever state the drivers are in. None where it will not say."""
    with suppress(Failure, OSError):
        if sys.platform == "win32":
            shell = Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32/WindowsPowerShell/v1.0/powershell.exe")
            query = "(Get-CimInstance Win32_VideoController -ErrorAction Stop).PNPDeviceID"
            listing = process.run([shell, "-NoProfile", "-NonInteractive", "-Command", query], timeout=60).stdout
            return {vendor.lower() for vendor in re.findall(r"PCI\\VEN_(\w{4})", listing)}
        devices = Path("/sys/bus/pci/devices").glob("*")
        cards = (each for each in devices if (each / "class").read_text().startswith(_DISPLAY_CLASS))
        return {(card / "vendor").read_text().strip().removeprefix("0x") for card in cards}
    return None


def prove(project: Project, draft: Path, *, patched: bool, use_cards: bool, yes: bool) -> dict[str, Any]:
    """Smoke-test a new stage. In the result, `unproven` says what could not be shown, and why."""
    backend, cause = accelerator_in(draft), "The build was told not to use the cards (--no-cards)."
    if use_cards or not backend:
        try:
            return _as_it_is(project, draft, patched=patched, yes=yes)
        except _NoCard as failure:
            cause = failure.cause
    # The server opens every back end that lies beside it, whatever its flags, so a copy runs without them.
    with temporary(draft.with_name("partial-cpu")) as copy:
        libraries.copy_into(copy, (path for path in draft.iterdir() if not _BACK_END.fullmatch(path.name)))
        result = smoke_test(copy / SERVER, project.workspace.logs / "cpu", patched=patched)
    return result | {"unproven": f"The {backend} back end has not run. {cause}", "cards_skipped": not use_cards}


def prove_stage(project: Project, folder: Path | None, *, yes: bool) -> dict[str, Any]:
    """The smoke test of a finished stage, which stays as it is. It fails if it cannot use the cards."""
    with project.locked() as project:
        if not (found := stage.Stage.at(folder) if folder else stage.current(project.workspace)):
            raise Failure("Nothing has been built yet.", f"Run `{PROGRAM} build`, or name one with --stage.")
        if changed := ", ".join(stage.changed_files(found.path, found.manifest)):
            raise Failure(f"{found.path} differs from its manifest in: {changed}.", "Build or copy it again.")
        if found.manifest.checker_failed and accelerator_in(found.path):
            raise Failure(batches.NOT_COMPARED, "Update llama-suffix, and build with --recheck.")
        return _as_it_is(project, found.path, patched=bool(found.manifest.smoke["drafters"]), yes=yes)


def _as_it_is(project: Project, folder: Path, *, patched: bool, yes: bool) -> dict[str, Any]:
    """On the cards, if the stage has a back end for them."""
    logs = project.workspace.logs
    if not (backend := accelerator_in(folder)):
        return smoke_test(folder / SERVER, logs, patched=patched)
    # The system is asked, since a broken run-time also sees no card. If it will not say, assume one.
    vendors, (card, makers) = card_vendors(), _MAKERS.get(backend, _ANY_MAKER)
    fitted = vendors is None or bool(vendors & makers)
    started: list[Devices] = []

    def no_card(outcome: str) -> _NoCard:
        return _NoCard(f"This machine has no {card}. {outcome}", "Run this on a machine with the card.")

    def check(devices: Devices) -> None:
        started.append(devices)
        if devices.backend == CPU and not fitted:
            raise no_card("The server ran on the CPU.")
        wanted = sycl_backend_wanted(project) if backend == "sycl" else backend
        if devices.backend == CPU or (backend == "sycl" and devices.backend != wanted):
            raise Failure(f"The server fell back to {devices}, though {wanted} cards were asked for.", _what_to_do())

    def run() -> dict[str, Any]:
        env = card_environment(project)
        result = smoke_test(folder / SERVER, logs, patched=patched, env=env, check=check)
        compared = batches.compare_with_cpu(folder, logs, bare_environment(env))
        return result | {"batches": compared} | ({} if compared else {"unproven": batches.NOT_COMPARED})

    with cards_reserved(project, yes=yes) as reserved_cards:
        if fitted:
            console.note("A card's first request compiles kernels, which takes a while.")
        try:
            return undisturbed(reserved_cards, run)
        except ServerFailure as failure:
            if started:
                raise
            if fitted:
                raise Failure(failure.cause, f"{failure.next_step} {_what_to_do()}") from None
            reason = re.search(r"what\(\): +(.*)", failure.log_text)
            raise no_card(f"{failure.summary}: {reason[1].strip()}" if reason else f"{failure.summary}.") from None


def _what_to_do() -> str:
    profile, stock = given().get("profile"), given().get("stock")
    return (
        f"Run `{typed('doctor', profile=profile)}`, and update the card's driver. "
        f"`{typed('build', profile=profile, stock=stock, no_cards=True)}` stages the server without testing the cards, "
        "so that you can look into it."
    )
