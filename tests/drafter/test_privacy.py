"""What one client can learn of another from a real server's accepted drafts."""

import gzip
import http.client
import json
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from llama_suffix.core import process
from llama_suffix.llama.environment import inherited_environment
from llama_suffix.llama.server import LOOPBACK, Server, free_port
from llama_suffix.llama.tiny_model import Shape, write_model

from support.drafting import EAGER, SUFFIX, WITH_MTP, token_file
from support.lab import wait_for
from support.tiny_variants import END, FIRST_WORD, ring

pytestmark = pytest.mark.real

ALICE, BOB, SALT = "alice-7f3a9c1e-key", "bob-52d8e6b4-key", "salt-0b9d4e7a"
KEYS = ("--api-key", f"{ALICE},{BOB}")
SHARE, PROXY = (("--spec-suffix-keys", mode) for mode in ("shared", "proxy"))
VOCABULARY = 60_000
RARE = Shape(vocabulary=VOCABULARY, words=range(VOCABULARY - 1000, VOCABULARY))
HEAD_ALONE = ("--spec-type", "draft-mtp", "--spec-draft-head-percent", 45)


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


def ask(server, key, prompt, count, **options):
    body = {"prompt": prompt, "n_predict": count, "temperature": 0, "cache_prompt": False} | options
    reply = server.session.post(f"{server.url}/completion", json=body, headers=bearer(key), timeout=120)
    assert reply.ok, reply.text
    return reply.json()


def accepted(server, key, prompt, count=30, **options):
    return ask(server, key, prompt, count, **options)["timings"].get("draft_n_accepted", 0)


def state(server, key):
    return server.session.get(f"{server.url}/slots", headers=bearer(key)).json()[0]["speculative_suffix"]


def knows(server, key, **options):
    """Whether the drafter has this owner's earlier reply to the same prompt. Afterwards it has."""
    return accepted(server, key, ring(0, 1), **options) > 0


@pytest.fixture(scope="module")
def rare_model(tmp_path_factory):
    """Reading its output matrix takes most of a step, so that drafts pay by far."""
    write_model(path := tmp_path_factory.mktemp("rare") / "rare.gguf", "F32", RARE)
    return path


@pytest.mark.parametrize(("flags", "is_shared"), [((), False), (SHARE, True)], ids=["no flag", "shared"])
def test_bob_cannot_tell_which_12_tokens_alice_generated(start, rare_model, flags, is_shared):
    def say(key, prompt, first, count):
        """A grammar makes the model say these words. Returns how many were accepted from drafts."""
        words = " ".join(f"<[{token}]>" for token in RARE.words[first : first + count])
        return accepted(server, key, prompt, count, grammar=f"root ::= {words}")

    with start(*SUFFIX, *KEYS, *flags, "-np", 4, model=rare_model) as server:
        for key in (ALICE, BOB, ALICE, BOB):  # until drafts are known to pay
            say(key, [1, *RARE.words[900:960]], 900, 60)
        found = 0
        for trial in range(10):
            say(ALICE, [1, 300 + trial], 20 * trial, 16)
            found += say(BOB, [1, 400 + trial], 20 * trial + 2, 12) > 0
    assert found >= 3 if is_shared else found == 0


def test_each_key_and_each_salt_remembers_its_own_replies_and_all_have_the_corpus(start, counter, tmp_path):
    owners = [(ALICE, None), (BOB, None), (ALICE, SALT), (BOB, SALT), (BOB, "another")]
    corpus = token_file(tmp_path / "c.bin", ring(100, 50))
    with start(*SUFFIX, *EAGER, *KEYS, "--spec-suffix-corpus", corpus, model=counter) as server:
        assert [knows(server, key, cache_salt=salt) for key, salt in owners] == [False] * 5
        assert [knows(server, key, cache_salt=salt) for key, salt in owners] == [True] * 5
        assert all(accepted(server, key, ring(100, 1), cache_salt=salt) > 20 for key, salt in owners)


@pytest.mark.parametrize("flags", [(), (*KEYS, *SHARE)], ids=["no keys", "trusted keys"])
def test_where_keys_are_not_told_apart_salts_still_are(start, counter, flags):
    with start(*SUFFIX, *EAGER, *flags, model=counter) as server:
        assert [knows(server, key) for key in (ALICE, BOB)] == [False, True]
        assert [knows(server, key, cache_salt=SALT) for key in (ALICE, BOB)] == [False, True]


def test_keys_that_a_proxy_has_checked_are_kept_apart_and_nothing_is_kept_without_one(start, counter):
    def knows_with(headers):
        body = {"prompt": ring(0, 1), "n_predict": 30, "temperature": 0, "cache_prompt": False}
        reply = server.session.post(f"{server.url}/completion", json=body, headers=headers)
        return reply.json()["timings"].get("draft_n_accepted", 0) > 0

    with start(*SUFFIX, *EAGER, *PROXY, model=counter) as server:
        assert [knows(server, key) for key in (ALICE, BOB, ALICE)] == [False, False, True]
        assert knows_with({"X-Api-Key": BOB})
        kept = state(server, None)["cache_tokens"]
        # Beside Basic authentication, llama-swap has not checked X-Api-Key.
        for headers in ({}, {"Authorization": "Basic dTpw", "X-Api-Key": "unchecked"}):
            assert [knows_with(headers), knows_with(headers)] == [False, False]
        assert state(server, None)["cache_tokens"] == kept
        assert [knows(server, None, cache_salt=SALT) for _ in range(2)] == [False, True]
    assert server.log_text().count("a request has no API key") == 1


CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 30}
ENDPOINTS = {
    "/completion": {"prompt": [ring(0, 1), ring(50, 1)], "n_predict": 30},
    "/v1/completions": {"prompt": ring(0, 1), "max_tokens": 30, "n": 2},
    "/v1/chat/completions": CHAT,
    "/v1/responses": {"input": "a", "max_output_tokens": 30},
    "/v1/messages": CHAT,
    "/infill": {"input_prefix": "a", "input_suffix": "b", "n_predict": 30},
}


def test_every_endpoint_keeps_owners_apart_and_logs_no_secret(start, counter, tmp_path):
    infill = (
        f"tokenizer.ggml.fim_{part}_token_id=int:{FIRST_WORD + n}" for n, part in enumerate(("pre", "suf", "mid"))
    )
    flags = ("--override-kv", ",".join(infill), "--logit-bias", f"{END}-inf", "--chat-template", "chatml")
    path = tmp_path / "cache.bin"
    with start(
        *SUFFIX, *EAGER, *KEYS, *flags, "-np", 2, "-lv", 5, "--spec-suffix-cache-file", path, model=counter
    ) as server:

        def gains(route, headers, salt):
            before = state(server, ALICE)["suffix"]["accepted"]
            body = ENDPOINTS[route] | {"temperature": 0, "cache_salt": salt}
            reply = server.session.post(server.url + route, json=body, headers=headers)
            assert reply.ok, reply.text
            assert SALT not in reply.text
            return state(server, ALICE)["suffix"]["accepted"] > before

        for route in ENDPOINTS:
            salt = SALT + route
            owners = [(bearer(ALICE), salt), ({"X-Api-Key": BOB}, salt), (bearer(ALICE), salt + "2")]
            assert [gains(route, *owner) for owner in owners] == [False] * 3, route
            assert gains(route, {"x-api-key": ALICE}, salt), route
            assert gains(route, {"authorization": BOB}, salt), route
            for bad in (7, "", ["a"]):
                body = ENDPOINTS[route] | {"cache_salt": bad}
                reply = server.session.post(server.url + route, json=body, headers=bearer(BOB))
                assert (reply.status_code, "must be a non-empty string" in reply.text) == (400, True), route
        shown = server.session.get(f"{server.url}/slots", headers=bearer(BOB)).content
        wait_for(lambda: path.stat().st_size > 20_000)
    assert "converted request" in server.log_text()
    for secret in (ALICE, BOB, SALT):
        assert secret.encode() not in server.log.read_bytes() + path.read_bytes() + shown


def test_a_header_that_was_not_accepted_makes_no_owner(start, counter):
    with start(*SUFFIX, *KEYS, model=counter) as server:
        body = json.dumps({"prompt": ring(0, 1), "n_predict": 3}).encode()
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
        connection.putrequest("POST", "/completion")
        for name, value in (("Authorization", BOB), ("Authorization", "unknown"), ("Content-Length", len(body))):
            connection.putheader(name, value)
        connection.endheaders(body)
        reply = connection.getresponse()
        assert (reply.status, b"exactly one API key" in reply.read()) == (400, True)
        connection.close()


def test_without_suffix_a_salt_is_ignored_as_in_stock(start, counter):
    with start(model=counter) as server:
        assert ask(server, None, ring(0, 1), 3, cache_salt=7)["tokens_predicted"] == 3


@pytest.mark.parametrize(
    ("flags", "is_shared"), [(KEYS, False), (PROXY, False), ((), True)], ids=["keys", "proxy", "no keys"]
)
def test_a_routers_child_knows_which_keys_the_router_checks(staged_server, counter, tmp_path, flags, is_shared):
    port, log = free_port(), tmp_path / "router.log"
    argv = [staged_server, "--models-dir", counter.parent, "--host", LOOPBACK, "--port", port, "-c", 512, "-t", 1]
    argv = [*map(str, argv), *SUFFIX, *EAGER, *flags]
    with (
        log.open("wb") as stream,
        requests.Session() as session,
        process.spawn(argv, env=inherited_environment(), stdout=stream) as child,
    ):
        session.trust_env = False
        session.headers["Connection"] = "close"  # a router may close it after a reply, as the next request is sent
        server = Server(f"http://{LOOPBACK}:{port}", log, child, session)
        server.wait_until_ready(60)
        assert [knows(server, key, model="counter") for key in (ALICE, BOB, ALICE)] == [False, is_shared, True]
    assert ALICE not in server.log_text()


def test_a_flood_of_salts_stays_within_the_limit_and_spares_another_key(start, counter):
    with start(*SUFFIX, *EAGER, *KEYS, "--spec-suffix-cache-size", 1, model=counter) as server:
        knows(server, ALICE)
        resident = []
        for number in range(300):
            ask(server, BOB, ring(0, 1), 8, cache_salt=f"salt {number}")
            resident.append(psutil.Process(server.child.pid).memory_info().rss)
        assert 0.9 * 2**20 < state(server, BOB)["cache_bytes"] <= 2**20
        assert knows(server, ALICE)
        assert [knows(server, BOB, cache_salt=f"salt {number}") for number in (0, 299)] == [False, True]
    assert resident[-1] - resident[20] < 32 * 2**20


@pytest.fixture(params=["first", "second"])
def older_file(request, checkout, tmp_path):
    """In format 1 or 2, with a reply to ring(0, 1), from a server that wrote that format."""
    packed = checkout.root / f"tests/support/{request.param}_release_cache.gz"
    (path := tmp_path / "cache.bin").write_bytes(gzip.decompress(packed.read_bytes()))
    return path


def test_an_older_files_replies_wait_for_a_lone_user_and_then_stay_with_that_key(start, counter, older_file):
    def served(keys, *askers):
        flags = ("--api-key", keys) if keys else ()
        before = older_file.read_bytes()
        with start(*SUFFIX, *EAGER, *flags, "--spec-suffix-cache-file", older_file, model=counter) as server:
            counts = [accepted(server, key, ring(0, 1), 50, cache_salt=salt) for key, salt in askers]
            wait_for(lambda: older_file.read_bytes() != before)
        return counts

    assert served(f"{ALICE},{BOB}", (BOB, None)) == [0]
    assert served(None, (None, None), (None, SALT)) == [48, 0]
    assert served(ALICE, (ALICE, None), (ALICE, SALT)) == [48, 0]
    assert served("a-new-key", ("a-new-key", None)) == [0]
    assert served(f"{ALICE},{BOB}", (ALICE, None), (BOB, None)) == [48, 48]


def test_a_lone_key_has_an_older_file_at_once(start, counter, older_file):
    with start(*SUFFIX, *EAGER, "--api-key", ALICE, "--spec-suffix-cache-file", older_file, model=counter) as server:
        assert accepted(server, ALICE, ring(0, 1), 50) == 48
    assert server.log_text().count("now belong to the server's only key") == 1


@pytest.mark.parametrize("flags", [KEYS, PROXY, (), SHARE], ids=["keys", "proxy", "no keys", "shared"])
def test_the_log_says_when_an_older_file_is_withheld(start, counter, older_file, flags):
    with start(*SUFFIX, *EAGER, *flags, "--spec-suffix-cache-file", older_file, model=counter) as server:
        is_withheld = not knows(server, BOB)
    assert is_withheld == (flags in (KEYS, PROXY)) == ("not used; --spec-suffix-keys shared" in server.log_text())


@pytest.mark.parametrize(
    ("speakers", "flags", "is_kept"),
    [([ALICE], (*KEYS, *SHARE), True), ([ALICE], (), False), ([ALICE, BOB], (*KEYS, *SHARE), False)],
    ids=["shared", "no keys", "two memories"],
)
def test_a_lone_keys_replies_are_shared_only_on_request(start, counter, tmp_path, speakers, flags, is_kept):
    common = (*SUFFIX, *EAGER, "--spec-suffix-cache-file", path := tmp_path / "cache.bin")
    with start(*common, *KEYS, model=counter) as server:
        for key in speakers:
            size = path.stat().st_size
            knows(server, key)
            wait_for(lambda size=size: path.stat().st_size > size)
    with start(*common, *flags, model=counter) as server:
        assert knows(server, BOB) == is_kept == ("are now shared" in server.log_text())


def sizes_of_the_head(server):
    """Each size that it has changed to. A text whose rows it lacks sends it back to the whole matrix."""
    return [int(rows) for rows in re.findall(r"short draft head: (\d+) of", server.log_text())]


@pytest.mark.parametrize("types", [HEAD_ALONE, WITH_MTP], ids=["alone", "with suffix"])
@pytest.mark.parametrize("asker", [ALICE, BOB], ids=["same key", "other key"])
def test_the_short_head_has_only_the_rows_of_the_key_that_asks(start, rare_model, types, asker):
    with start(*types, *KEYS, "-lv", 5, model=rare_model) as server:
        ask(server, ALICE, [1, *RARE.words], 1)
        assert accepted(server, asker, [1, *RARE.words[:3]], 60) > 0
    assert sizes_of_the_head(server)
    assert (VOCABULARY in sizes_of_the_head(server)) == (asker == BOB)


def test_the_short_head_drafts_the_same_whatever_another_key_has_said(start, rare_model):
    def counts_after(prompt):
        with start(*HEAD_ALONE, *KEYS, model=rare_model) as server:
            ask(server, ALICE, prompt, 1)
            timings = ask(server, BOB, [1, *RARE.words[:3]], 12)["timings"]
        return timings["draft_n"], timings["draft_n_accepted"]

    assert counts_after([1, *RARE.words]) == counts_after([1, 5, 6])


def test_keys_that_are_busy_together_get_the_tokens_of_plain_decoding(start, rare_model):
    def replies(*flags):
        with start(*flags, *KEYS, "-np", 2, model=rare_model) as server, ThreadPoolExecutor(2) as pool:
            asked = [pool.submit(ask, server, key, [1, *RARE.words[:3]], 80) for key in (ALICE, BOB)]
            return [each.result()["content"] for each in asked]

    assert replies(*WITH_MTP) == replies()
