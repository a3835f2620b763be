"""Beside a block drafter of the DFlash family, suffix takes repeated text and leaves the rest as it was."""

import math
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import gguf
import pytest

from support.drafting import EAGER, PROMPTS, complete, complete_all, has_flag, statistics, token_file
from support.tiny_dflash import CANDIDATES, write_block_drafter
from support.tiny_variants import CYCLE, FIRST_WORD, ring

pytestmark = pytest.mark.real

# With these, the size of a batch does not change the rounding.
EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-tb", 1)
POLICIES = {"cost": (), "fixed": EAGER}
LENGTH = 260


@pytest.fixture(scope="module")
def steady_hybrid(tiny_model, tmp_path_factory):
    """The hybrid model, heeding its context so little that every word has its usual successor."""
    path = shutil.copy(tiny_model, tmp_path_factory.mktemp("models"))
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if tensor.name.endswith(("ffn_down.weight", "ssm_out.weight", "attn_output.weight")):
            tensor.data[...] /= 10
    return path


@pytest.fixture
def block_drafter(staged_server, tmp_path):
    def written(kind, target, words=None):
        if not has_flag(staged_server, f"draft-{kind}"):
            pytest.skip(f"this llama.cpp has no draft-{kind}")
        return write_block_drafter(tmp_path / "drafter.gguf", target, kind, words)

    return written


def corpus_of_passages(path, texts):
    """Knows the texts but for short gaps, so that many of the block drafter's steps come straight after suffix's.

    Each passage goes on wrongly for longer than the rollback window.
    """
    passages = [
        (*text[at : at + 20], *range(3 + at // 2, 33 + at // 2)) for text in texts for at in range(6, LENGTH, 26)
    ]
    return "--spec-suffix-corpus", token_file(path, [token for passage in passages for token in passage])


def texts_of(server, prompts):
    return [each["tokens"] for each in complete_all(server, prompts, LENGTH)]


@pytest.mark.parametrize(("kind", "slots"), [("dflash", 1), ("dflash", 3), ("dspark", 3), ("dflash2", 3)])
def test_greedy_replies_are_those_of_plain_decoding(start, block_drafter, tiny_model, tmp_path, kind, slots):
    drafters = ("--spec-type", f"suffix,draft-{kind}", "-md", block_drafter(kind, tiny_model))
    with start(*EXACT, "-np", slots) as server:
        plain = texts_of(server, PROMPTS)
    corpus = corpus_of_passages(tmp_path / "corpus.bin", plain)

    for policy, flags in POLICIES.items():
        with start(*EXACT, "-np", slots, *drafters, *corpus, *flags) as server:
            assert texts_of(server, PROMPTS) == plain, policy
            block = statistics(server)["other"]
        assert block["drafted"] > block["accepted"] > 0, policy


@pytest.mark.parametrize(
    ("kind", "target", "slots"),
    [
        ("dflash", "counter", 1),
        ("dflash", "steady_hybrid", 1),
        ("dflash", "steady_hybrid", 3),
        ("dspark", "counter", 3),
        ("dflash2", "steady_hybrid", 3),
    ],
)
def test_the_block_drafter_is_right_as_often_as_alone(start, block_drafter, request, tmp_path, kind, target, slots):
    model = request.getfixturevalue(target)
    common = ("-np", slots, "-md", block_drafter(kind, model))
    with start(*common, "--spec-type", f"draft-{kind}", model=model) as server:
        # The drafter needs a few words that follow each other.
        prompts = [complete(server, [FIRST_WORD + CYCLE + 270 * n], 5)["tokens"] for n in range(3)]
        alone = complete_all(server, prompts, LENGTH)
    share_alone = sum(each["accepted"] for each in alone) / sum(each["drafted"] for each in alone)
    assert share_alone > 0.9
    texts = [each["tokens"] for each in alone]
    corpus = corpus_of_passages(tmp_path / "corpus.bin", texts)

    for policy, flags in POLICIES.items():
        with start(*common, "--spec-type", f"suffix,draft-{kind}", *corpus, *flags, model=model) as server:
            assert texts_of(server, prompts) == texts, policy
            block, own, appended = (statistics(server)[origin] for origin in ("other", "suffix", "appended"))
        assert own["accepted"] + appended["accepted"] > 0, policy
        assert block["accepted"] > 0.85 * share_alone * block["drafted"] > 0, policy


def largest_deviation(pairs, chances):
    """How many standard deviations the count of any word after any other is from the model's expectation."""
    counts, totals = Counter(pairs), Counter(before for before, _ in pairs)
    return max(
        abs(counts[before, word] - totals[before] * chance) / math.sqrt(totals[before] * chance * (1 - chance))
        for before in chances
        for word, chance in chances[before].items()
    )


@pytest.mark.parametrize("slots", [1, 3])
def test_sampled_block_drafts_keep_the_distribution(start, block_drafter, counter, slots):
    # The counter heeds only the last token. Held to a few words, it counts on in about four cases of five.
    words = ring(0, CANDIDATES)
    sampling = {"temperature": 100, "top_k": len(words), "top_p": 1, "min_p": 0}
    sampling |= {"logit_bias": [[word, 1000] for word in words]}
    flags = ("--spec-type", "suffix,draft-dflash2", "--spec-draft-sampling", "probabilistic")
    flags += ("-md", block_drafter("dflash2", counter, words))

    with start(model=counter) as server:
        probes = {each: complete(server, [each], 1, n_probs=4, post_sampling_probs=True, **sampling) for each in words}
    chances = {
        before: {each["id"]: each["prob"] for each in reply["completion_probabilities"][0]["top_probs"]}
        for before, reply in probes.items()
    }

    with start(*flags, "-np", slots, model=counter) as server, ThreadPoolExecutor(slots) as pool:
        replies = list(pool.map(lambda seed: complete(server, words, 400, seed=seed, **sampling), range(12)))
        assert statistics(server)["other"]["accepted"] > 0
    pairs = [pair for reply in replies for pair in pairwise(reply["tokens"])]
    assert largest_deviation(pairs, chances) < 5

    # It would notice if one more word in five were the one that history expects.
    favoured = [(before, max(chances[before], key=chances[before].get)) for before, _ in pairs[::5]]
    assert largest_deviation([*pairs, *favoured], chances) > 5
