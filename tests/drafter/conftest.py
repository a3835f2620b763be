import itertools

import pytest

from llama_suffix.llama.server import serve

from support.drafting import PROMPTS, complete
from support.tiny_variants import write_counter


@pytest.fixture(scope="module")
def staged_server(either_server):
    return either_server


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
