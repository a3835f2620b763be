"""Tests a server by generating tokens with it, since `--version` also works on binaries that cannot generate."""

import re
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from llama_suffix.core.errors import Failure
from llama_suffix.llama.devices import Devices, parse_devices
from llama_suffix.llama.environment import bare_environment
from llama_suffix.llama.server import Server, ServerFailure, serve
from llama_suffix.llama.tiny_model import tiny_model

_PROMPT = [1, 300, 400, 500]
_TOKENS = 96
# Two threads suit so small a model, and the drafters' statistics are logged from level 4.
# Fitting would load the model once in silence, and ggml-sycl lists its devices only the first time.
_FLAGS = ("-c", "2048", "-np", "1", "-t", "2", "-lv", "4", "--fit", "off")
_SPEC_TYPES = ("suffix", "suffix,draft-mtp")
_LOG_LAG_SECONDS = 5


@dataclass(frozen=True)
class _Reply:
    tokens: list[int]
    drafted: int


def smoke_test(
    binary: Path,
    logs: Path,
    *,
    patched: bool,
    exact: bool,
    env: Mapping[str, str] | None = None,
    check_devices: Callable[[Devices], None] = lambda _: None,
) -> dict[str, Any]:
    """What the manifest records. `exact` requires plain decoding's greedy tokens, as holds on the CPU."""
    # ggml also loads back ends from the current folder.
    start = partial(serve, binary, tiny_model(), env=bare_environment(env), cwd=binary.parent)
    with start(_FLAGS, logs / "smoke-plain.log") as server:
        devices = _devices_in_use(server)
        check_devices(devices)
        has_web_ui = server.has_page("/")
        # The model's own text in the prompt gives the drafter something to find again.
        prompt = [*_PROMPT, *_generate(server, _PROMPT).tokens, *_PROMPT[1:]]
        plain = _generate(server, prompt)
    drafters = {}
    for spec_type in _SPEC_TYPES if patched else ():
        flags = (*_FLAGS, "--spec-type", spec_type, "--spec-suffix-policy", "fixed")
        with start(flags, logs / f"smoke-{spec_type.replace(',', '-')}.log") as server:
            reply = _generate(server, prompt)
            accepted = _accepted_suffix_tokens(server)
        if not accepted:
            raise ServerFailure(f"accepted no suffix draft with --spec-type {spec_type}", server.log)
        if exact and reply.tokens != plain.tokens:
            at = next(n for n, pair in enumerate(zip(reply.tokens, plain.tokens, strict=True)) if pair[0] != pair[1])
            raise Failure(
                f"With --spec-type {spec_type}, greedy token {at} differs from plain decoding's.", f"Read {server.log}."
            )
        drafters[spec_type] = {
            "drafted": reply.drafted,
            "suffix_accepted": accepted,
            "same_tokens": reply.tokens == plain.tokens,
        }
    return {
        "tokens": _TOKENS,
        "drafters": drafters,
        "web_ui": has_web_ui,
        "backend": devices.backend,
        **asdict(devices),
    }


def _devices_in_use(server: Server) -> Devices:
    """The log is written by a thread of its own, which may lag behind the server's answers."""
    deadline = time.monotonic() + _LOG_LAG_SECONDS
    while "model loaded" not in server.log_text() and time.monotonic() < deadline:
        time.sleep(0.05)
    return parse_devices(server.log_text())


def _generate(server: Server, prompt: list[int]) -> _Reply:
    request = {"n_predict": _TOKENS, "temperature": 0, "ignore_eos": True, "cache_prompt": False, "return_tokens": True}
    reply = server.post("/completion", {"prompt": prompt, **request})
    tokens = reply.get("tokens", [])
    if len(tokens) != _TOKENS:
        raise ServerFailure(f"generated {len(tokens)} tokens, not {_TOKENS}", server.log)
    return _Reply(tokens, reply.get("timings", {}).get("draft_n", 0))


def _accepted_suffix_tokens(server: Server) -> int:
    """From the log, since a reply's timings add MTP's drafts to ours. A later request flushes the earlier lines."""
    server.post("/completion", {"prompt": _PROMPT, "n_predict": 1})
    counts = re.findall(r"statistics +suffix:.*#acc tokens = +(\d+)", server.log_text())
    return int(counts[0]) if counts else 0
