"""MTP's short head in a real server, on models whose output matrix is most of an MTP call."""

import re
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest

from llama_suffix.llama.tiny_model import Shape, write_model

from support.drafting import WITH_MTP, complete, complete_all, token_file
from support.lab import wait_for

pytestmark = pytest.mark.real

VOCABULARY = 60_000
COMMON = Shape(vocabulary=VOCABULARY)
RARE = replace(COMMON, words=range(VOCABULARY - 1000, VOCABULARY))
MTP = ("--spec-type", "draft-mtp", "-lv", 5)
SHORT = (*MTP, "--spec-draft-head-percent", 45)


@pytest.fixture
def model(tmp_path):
    def written(shape, weights="Q8_0", **options):
        write_model(tmp_path / "wide.gguf", weights, shape, **options)
        return min(tmp_path.glob("wide*.gguf"))

    return written


def prompt(shape, number=0):
    return [1, *shape.words[3 * number : 3 * number + 3]]


def rows_used(server):
    """Each size that the head has changed to. It starts as the whole matrix."""
    return [int(rows) for rows in re.findall(r"short draft head: (\d+) of", server.log_text())]


def replies(start, path, shape, *flags):
    with start(*flags, model=path) as server:
        return complete(server, prompt(shape), 100), server


@pytest.mark.parametrize(
    ("weights", "shape", "options"),
    [
        ("F32", COMMON, {}),
        ("Q4_0", COMMON, {}),
        ("Q8_0", replace(COMMON, tied=True), {}),
        ("BF16", COMMON, {"tensors_per_file": 1}),
    ],
    ids=["plain", "quantised", "tied", "split"],
)
def test_it_drafts_what_the_whole_matrix_drafts(start, model, weights, shape, options):
    path = model(shape, weights, **options)
    whole, stock = replies(start, path, shape, *MTP)
    short, server = replies(start, path, shape, *SHORT)
    assert "short draft head" not in stock.log_text()
    assert 0 < rows_used(server)[-1] < 0.45 * VOCABULARY
    assert short["tokens"] == whole["tokens"]
    assert short["accepted"] >= 0.95 * whole["accepted"] > 20


def test_it_does_not_make_the_context_reserve_its_graphs_again(start, model):
    with start(*SHORT, model=model(RARE)) as server:
        complete(server, prompt(RARE), 2)
        before = wait_for(lambda: "stop processing" in server.log_text() and server.log_text().count("reserving ..."))
        complete(server, prompt(RARE), 100)
    assert len(set(rows_used(server))) > 1
    assert server.log_text().count("reserving ...") == before


def test_rare_tokens_take_the_whole_matrix_until_the_traffic_has_shown_them(start, model):
    path = model(RARE)
    whole, _ = replies(start, path, RARE, *MTP)
    first, server = replies(start, path, RARE, *SHORT)
    assert VOCABULARY in rows_used(server)
    assert first["accepted"] >= 0.85 * whole["accepted"] > 20

    with start(*SHORT, model=path) as server:
        complete(server, [1, *RARE.words], 1)
        again = complete(server, prompt(RARE), 100)
    assert VOCABULARY not in rows_used(server)
    assert again["accepted"] >= 0.95 * whole["accepted"]


def test_it_is_on_beside_suffix_and_takes_the_corpus_with_several_busy_slots(start, model, tmp_path):
    path, prompts = model(RARE, "F32"), [prompt(RARE, number) for number in range(3)]
    with start(model=path) as server:
        plain = [complete(server, each, 60)["tokens"] for each in prompts]
    corpus = token_file(tmp_path / "corpus.bin", RARE.words)
    with start(*WITH_MTP, "--spec-suffix-corpus", corpus, "-np", 3, "-lv", 5, model=path) as server:
        drafted = complete_all(server, prompts, 60)
    assert [each["tokens"] for each in drafted] == plain
    assert all(each["accepted"] > 5 for each in drafted)
    assert rows_used(server)
    assert VOCABULARY not in rows_used(server)


@pytest.mark.parametrize("flags", [("--spec-draft-head-percent", 100), ("--spec-suffix-policy", "fixed")])
def test_it_can_be_left_off_beside_suffix(start, flags):
    with start(*WITH_MTP, *flags) as server:
        assert "short draft head" not in server.log_text()


def test_it_turns_itself_off_where_its_logits_are_not_the_models(start, model, tmp_path):
    # The graph multiplies the logits by this tensor, of which the short head knows nothing.
    reader, scaled = gguf.GGUFReader(model(COMMON, "F32")), tmp_path / "scaled.gguf"
    out = gguf.GGUFWriter(scaled, "qwen35")
    for field in reader.fields.values():
        if not field.name.startswith(("GGUF.", "general.architecture")):
            out.add_key_value(field.name, field.contents(), *field.types)
    for tensor in reader.tensors:
        out.add_tensor(tensor.name, tensor.data)
    out.add_tensor("blk.4.nextn.shared_head_head.weight", reader.get_tensor(1).data)
    out.add_tensor("blk.4.nextn.shared_head_head.scale", np.array([2], dtype=np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()

    reply, server = replies(start, scaled, COMMON, *SHORT)
    assert "short draft head: off, as its logits differ from the model's" in server.log_text()
    assert reply["accepted"] > 20


def test_it_is_read_from_a_separate_mtp_file_and_again_after_sleep(start, model, tmp_path):
    path = model(COMMON)
    with start(
        *SHORT, "-md", shutil.copy(path, tmp_path / "mtp.gguf"), "--sleep-idle-seconds", 1, model=path
    ) as server:
        first = complete(server, prompt(COMMON), 60)
        wait_for(lambda: server.ask("/props")["is_sleeping"])
        again = complete(server, prompt(COMMON), 60)
    assert len(re.findall(r"short draft head: \d+ MiB on CPU", server.log_text())) == 2
    assert first["tokens"] == again["tokens"]
    assert again["accepted"] > 20
