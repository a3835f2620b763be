"""The pytest plugin of upstream_server_tests.py. It runs in the Python that has upstream's requirements.

It puts local models in the place of those that the tests download, and skips a test that would leave loopback.
"""

import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import pytest

FOLDER = Path(os.environ["STAND_IN_FOLDER"])
LOOPBACK = "127.0.0.1"
WAYS_OUT = ("server_tools", "ui_mcp_proxy", "mcp_servers_config", "mcp_servers_json", "model_url", "mmproj_url")

outcomes: dict[str, str] = {}
drafting: set[str] = set()


def stay_on_loopback(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("socket.getaddrinfo", "socket.connect"):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if host != LOOPBACK:
            pytest.skip("needs the network")


def stand_in_for(name: str) -> str:
    # Gemma's tests are about context checkpoints, which the hybrid model makes too.
    return str(FOLDER / ("hybrid.gguf" if "gemma" in name else "draft.gguf" if "q4_0" in name else "model.gguf"))


def download_file(url: str, output_file_path: str | None = None) -> str:
    if "/stories15M-" not in url:
        pytest.skip("needs the network")
    return stand_in_for(url)


def pytest_configure() -> None:
    sys.addaudithook(stay_on_loopback)
    utils: Any = importlib.import_module("utils")
    upstream_start = utils.ServerProcess.start

    def start(server: Any, *arguments: Any, **options: Any) -> None:
        if server.server_host != LOOPBACK or any(getattr(server, name, None) for name in WAYS_OUT):
            pytest.skip("needs the network, tools or MCP")
        if server.model_hf_repo:
            server.model_file = stand_in_for(server.model_hf_repo)
        if server.model_file == stand_in_for("gemma"):
            server.n_ctx = 4096  # its tokens are bytes
        if server.server_embeddings and not server.pooling:
            server.pooling = "mean"
        if draft := getattr(server, "model_draft_hf_repo", None):
            server.model_draft = stand_in_for(draft)
        server.model_hf_repo = server.model_hf_file = server.model_draft_hf_repo = None
        server.offline = True
        upstream_start(server, *arguments, **options)

    utils.ServerProcess.start = start
    utils.ServerPreset.load_all = lambda: None
    utils.download_file = download_file


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    if (chosen := json.loads((FOLDER / "chosen.json").read_bytes())) is not None:
        items[:] = [item for item in items if item.nodeid in chosen]
    for item in items:
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.skip("needs a large model"))


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if outcomes.get(report.nodeid, "passed") == "passed":
        outcomes[report.nodeid] = report.outcome
    if "draft acceptance" in report.capstdout:
        drafting.add(report.nodeid)


def pytest_sessionfinish() -> None:
    (FOLDER / "results.json").write_text(json.dumps({"outcomes": outcomes, "drafting": len(drafting)}))
