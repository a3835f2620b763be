"""An image in the prompt of a real server. With M-RoPE it has many tokens, few positions and no text."""

import base64
import re

import pytest

from support.drafting import EAGER, SUFFIX, WITH_MTP, complete, token_file
from support.tiny_variants import FIRST_WORD, write_projector

pytestmark = pytest.mark.real

IMAGE = base64.b64encode(b"P6 128 128 255 " + bytes(range(256)) * 192).decode()
IMAGE_TOKENS = 256


@pytest.fixture(scope="module")
def seeing(start, tmp_path_factory):
    projector = write_projector(tmp_path_factory.mktemp("projector") / "projector.gguf")
    return lambda *flags: start("--mmproj", projector, "--no-warmup", *flags)


def prompt_for(server):
    return {"prompt_string": f"w1 {server.ask('/props')['media_marker']} w2", "multimodal_data": [IMAGE]}


@pytest.fixture(scope="module")
def plain_reply(seeing):
    with seeing() as server:
        reply = complete(server, prompt_for(server), 100)
    assert IMAGE_TOKENS < reply["tokens_evaluated"] < IMAGE_TOKENS + 60
    return reply["tokens"]


@pytest.mark.parametrize("types", [SUFFIX, WITH_MTP], ids=["alone", "mtp"])
def test_replies_are_those_of_plain_decoding(seeing, plain_reply, types):
    with seeing(*types, *EAGER) as server:
        replies = [complete(server, prompt_for(server), 100) for _ in range(2)]
    assert [each["tokens"] for each in replies] == [plain_reply] * 2
    assert replies[-1]["accepted"] > 90


@pytest.mark.parametrize("types", ["draft-mtp", "suffix,draft-mtp"])
def test_mtp_drafts_at_the_positions_that_follow_the_image(seeing, monkeypatch, types):
    monkeypatch.setenv("LLAMA_BATCH_DEBUG", "2")
    with seeing("--spec-type", types, "--spec-draft-n-max", 3, "-lv", 5) as server:
        assert complete(server, prompt_for(server), 20)["drafted"] > 0
    positions = set(map(int, re.findall(r"id = .*, pos = +(\d+), n_seq_id", server.log_text())))
    assert 40 < max(positions) < 100


def test_drafts_leave_room_for_the_images_of_a_shared_context(seeing, plain_reply, tmp_path):
    # Two such requests just fit. Both go on like the corpus for a while, which tempts to long drafts.
    corpus = token_file(tmp_path / "c.bin", [*plain_reply[:40], *range(FIRST_WORD, FIRST_WORD + 300)])
    with seeing(*SUFFIX, *EAGER, "-c", 768, "-np", 2, "-kvu", "--spec-suffix-corpus", corpus, "-lv", 5) as server:
        body = {"prompt": [prompt_for(server)] * 2, "n_predict": 300, "temperature": 0, "return_tokens": True}
        stop = f" w{plain_reply[59] - FIRST_WORD}"
        response = server.session.post(f"{server.url}/completion", json=body | {"stop": [stop]}, timeout=120)
    assert response.ok, response.text
    assert [each["tokens"] for each in response.json()] == [plain_reply[:60]] * 2
    assert all(each["timings"]["draft_n_accepted"] > 30 for each in response.json())
