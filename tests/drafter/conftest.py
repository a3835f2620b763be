import itertools
import os
from pathlib import Path

import pytest

from llama_suffix.build.pipeline import build
from llama_suffix.build.plan import BuildRequest
from llama_suffix.llama.server import serve

from support.drafting import PROMPTS, complete
from support.tiny_variants import write_counter

NAMED_SERVER = os.environ.get("LLAMA_SUFFIX_TEST_SERVER")


@pytest.fixture(scope="module", params=["checkout"] if NAMED_SERVER else ["checkout", "tested"])
def served_project(request):
    """Every test of the server runs at the pin, and at the newest commit that the series is tested on."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def staged_server(served_project):
    return Path(NAMED_SERVER) if NAMED_SERVER else build(served_project, BuildRequest(profile="cpu")).server


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    return write_counter(tmp_path_factory.mktemp("models") / "counter.gguf")


@pytest.fixture(scope="module")
def start(staged_server, tiny_model, tmp_path_factory):
    logs, numbers = tmp_path_factory.mktemp("logs"), itertools.count()

    def started(*flags, model=tiny_model):
        common = ["-c", "2048", "-np", "1", "-t", "1", "-lv", "4", "--cache-ram", "0"]
        return serve(staged_server, model, [*common, *map(str, flags)], logs / f"{next(numbers)}.log")

    return started


@pytest.fixture(scope="module")
def plain(start):
    with start() as server:
        return [complete(server, prompt, 150)["tokens"] for prompt in PROMPTS]
