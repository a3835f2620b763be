"""What the slow tests ask of every back end for cards."""

import re

from support.drafting import EAGER, default_window, statistics, token_file

PROMPT = [1, 300, 400, 500]
NEAR_TIE = 0.3  # in log probability
FLAGS = ("-c", "512", "-np", "1", "-ngl", "99", "-lv", "4", "--fit", "off", "--cache-ram", "0")


def complete(server, prompt, count, **options):
    request = {"n_predict": count, "temperature": 0, "return_tokens": True, "cache_prompt": False}
    return server.ask("/completion", {"prompt": prompt, **request, **options})


def assert_suffix_beside_mtp_decodes_as_plain_decoding_does(start, tmp_path, weights):
    """`start(weights, *flags)` serves the tiny model on the back end that is tested."""
    with start(weights) as server:
        plain = complete(server, PROMPT, 120)["tokens"]
    # A corpus that is nearly right makes long drafts, which are rejected at many depths. MTP drafts the rest.
    nearly_right = [300 if at in (20, 27, 50) else token for at, token in enumerate(plain[:80])]
    eager = [*EAGER, "--spec-suffix-n-max", 40]
    corpus = ["--spec-suffix-corpus", token_file(tmp_path / "corpus.bin", PROMPT + nearly_right)]
    with start(weights, "--spec-type", "suffix,draft-mtp", *eager, *corpus, "-lv", 5) as server:
        drafted = complete(server, PROMPT, 120)["tokens"]
        seen = statistics(server)
    log = server.log_text()
    steps = [(int(right), int(length)) for right, length in re.findall(r"accepted +(\d+)/ *(\d+) draft tokens", log)]
    assert seen["rollback_window"] == default_window(server)
    assert seen["suffix"]["accepted"] > 0
    assert seen["other"]["accepted"] > 0
    assert any(right > 8 for right, _ in steps)
    # The replay after a restore is also logged as a step with a rejection, so the others are those within the window.
    assert 0 < log.count("restoring speculative checkpoint") < sum(right < length for right, length in steps)
    if weights == "F32":
        assert drafted == plain
    elif drafted != plain:
        # Rounding may flip a near tie, after which the texts part. Every token must be one of plain decoding's best.
        with start(weights) as server:
            for at in range(len(drafted)):
                reply = complete(server, PROMPT + drafted[:at], 1, n_probs=5, cache_prompt=True)
                chances = {each["id"]: each["logprob"] for each in reply["completion_probabilities"][0]["top_logprobs"]}
                assert max(chances.values()) - chances[drafted[at]] < NEAR_TIE
