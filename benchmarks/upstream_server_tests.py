"""Runs upstream's own server tests on stock and on our server, and lists those that only stock passes.

    python benchmarks/upstream_server_tests.py TREE STOCK OURS --python PYTHON [--output FOLDER]

TREE is the source of STOCK. PYTHON has the packages of TREE/tools/server/tests/requirements.txt. Nothing is downloaded:
tiny random models stand in for the tests' own, so stock fails the tests that expect certain words or token counts.
Our server runs the tests that stock passed, without and with --spec-type suffix. Stock's results are kept in FOLDER
and used again, so give each commit a folder of its own.
"""

import argparse
import json
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

import gguf
import numpy as np
from pydantic import BaseModel

from llama_suffix.core import process
from llama_suffix.core.files import scratch_folder, write_atomic
from llama_suffix.llama.environment import inherited_environment
from llama_suffix.llama.server import free_port
from llama_suffix.llama.tiny_model import tiny_model

TESTS = Path("tools/server/tests")
# Read a file before you add it. The plugin cannot stop a request that makes the server itself fetch an address.
SUBJECTS = (
    *("basic", "chat_completion", "compat_anthropic", "compat_gcp", "compat_oai_responses", "completion", "ctx_shift"),
    *("embedding", "ignore_eos", "infill", "kv_keep_only_active", "metrics", "security", "sleep", "slot_save"),
    *("speculative", "template", "tokenize", "tool_call"),
)
FILES = [f"unit/test_{subject}.py" for subject in SUBJECTS]
TOO_FEW_RATES = "--spec-synth-rates needs one rate for each token of the longest draft, which is now suffix's"
# Tests whose premise no longer holds once suffix is added to their own drafter.
MAY_FAIL_WITH_SUFFIX = {
    "unit/test_slot_save.py::test_slot_restore_draft_state": "drafts depend on timings and on earlier replies",
    "unit/test_speculative.py::test_synth_ignores_target_tokens": TOO_FEW_RATES,
    "unit/test_speculative.py::test_synth_is_deterministic": TOO_FEW_RATES,
    "unit/test_speculative.py::test_with_and_without_draft": TOO_FEW_RATES,
}
EMBD = 64
STORY = "Once upon a time there was one little girl who said that the wise old owl and her dog went to play"


class Results(BaseModel):
    outcomes: dict[str, str]  # by test: passed, failed or skipped
    drafting: int  # the tests in which the server verified a draft

    def passed(self) -> list[str]:
        return [test for test, outcome in self.outcomes.items() if outcome == "passed"]

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {outcome}" for outcome, count in sorted(Counter(self.outcomes.values()).items()))
        return f"{counts}; drafts were verified in {self.drafting}"


def write_storyteller(path: Path, vocabulary: gguf.GGUFReader, distraction: float) -> None:
    """A model with Llama's tokenizer that tells one sentence over and over, so that suffix has drafts."""
    tokens, scores, kinds = (
        vocabulary.fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "scores", "token_type")
    )
    out = gguf.GGUFWriter(path, "llama")
    out.add_context_length(2048)
    out.add_embedding_length(EMBD)
    out.add_feed_forward_length(EMBD)
    out.add_block_count(1)
    out.add_head_count(1)
    out.add_layer_norm_rms_eps(1e-6)
    out.add_tokenizer_model("llama")
    out.add_token_list(tokens)
    out.add_token_scores(scores)
    out.add_token_types(kinds)
    for token, part in enumerate(("pre", "suf", "mid"), start=3):
        out.add_uint32(f"tokenizer.ggml.fim_{part}_token_id", token)

    rng = np.random.default_rng(0)
    embeddings = rng.standard_normal((len(tokens), EMBD))
    words = [tokens.index(piece) for word in STORY.split() if (piece := f"\u2581{word}") in tokens]
    head = np.zeros_like(embeddings)
    head[np.roll(words, -1)] = embeddings[words] / 8  # unsure enough that seeds matter
    tensors = {"token_embd": embeddings, "output": head}
    tensors |= {name: np.ones(EMBD) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")}
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        tensors[f"blk.0.{name}"] = distraction * rng.standard_normal((EMBD, EMBD)) / np.sqrt(EMBD)
    for name, values in tensors.items():
        out.add_tensor(f"{name}.weight", values.astype(np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def prepare(tree: Path, folder: Path) -> None:
    # The tests write beside themselves, and read the chat templates by a relative path.
    for part in (TESTS, "models/templates"):
        shutil.copytree(tree / part, folder / part)
    (folder / TESTS / "tmp").mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("upstream_server_plugin.py"), folder / TESTS)
    shutil.copy(tiny_model(), folder / "hybrid.gguf")
    vocabulary = gguf.GGUFReader(tree / "models/ggml-vocab-llama-spm.gguf")
    write_storyteller(folder / "model.gguf", vocabulary, 1.1)
    write_storyteller(folder / "draft.gguf", vocabulary, 0.0)


def run_tests(python: Path, folder: Path, server: Path, log: Path, chosen: list[str] | None, **extra: str) -> Results:
    write_atomic(folder / "chosen.json", json.dumps(chosen))
    env = inherited_environment() | extra
    env |= dict.fromkeys(("PORT", "LLAMA_SERVER_TEST_PORT_BASE", "AIP_HTTP_PORT"), str(free_port()))
    env |= {"LLAMA_SERVER_BIN_PATH": str(server.absolute()), "LLAMA_ARG_THREADS": "1", "no_proxy": "*"}
    env |= {"STAND_IN_FOLDER": str(folder), "LLAMA_CACHE": str(folder / "cache"), "GGML_NO_BACKTRACE": "1"}
    argv = [str(python.absolute()), "-m", "pytest", "-p", "upstream_server_plugin", "--tb=short", "-rfEs", *FILES]
    done = process.run(argv, cwd=folder / TESTS, env=env, check=False)
    write_atomic(log, done.stdout + done.stderr)
    if done.returncode not in (0, 1) or not (folder / "results.json").exists():
        sys.exit(f"pytest could not run the tests. Read {log}.")
    results = Results.model_validate_json((folder / "results.json").read_bytes())
    (folder / "results.json").unlink()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("tree", "stock", "ours"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--python", type=Path, required=True)
    parser.add_argument("--output", type=Path, default=Path(".work/upstream-server-tests"))
    options = parser.parse_args()

    others = [path for path in (options.tree / TESTS).glob("unit/test_*.py") if f"unit/{path.name}" not in FILES]
    count = sum(len(re.findall(rb"(?m)^ *def test_", path.read_bytes())) for path in others)
    print(f"Left out: {count} test functions in {len(others)} files, which need the network, tools or other models.")

    lost: list[str] = []
    with scratch_folder() as folder:
        prepare(options.tree, folder)
        kept = options.output / "stock.json"
        if not kept.exists():
            found = run_tests(options.python, folder, options.stock, options.output / "stock.log", None)
            write_atomic(kept, found.model_dump_json(indent=1))
        stock = Results.model_validate_json(kept.read_bytes())
        print(f"stock: {stock}", flush=True)
        if not stock.passed():
            kept.unlink()
            sys.exit(f"Stock passed no test, so there is nothing to compare. Read {options.output / 'stock.log'}.")

        # A test's own --spec-type is added to this one.
        for name, extra in {"ours": {}, "suffix": {"LLAMA_ARG_SPEC_TYPE": "suffix"}}.items():
            log = options.output / f"{name}.log"
            ours = run_tests(options.python, folder, options.ours, log, stock.passed(), **extra)
            print(f"{name}: {ours}", flush=True)
            for test in sorted(set(stock.passed()) - set(ours.passed())):
                if extra and test in MAY_FAIL_WITH_SUFFIX:
                    print(f"  {test} failed, and is expected to: {MAY_FAIL_WITH_SUFFIX[test]}")
                else:
                    lost.append(f"{log}: {test}")
    if lost:
        sys.exit("\n".join(["Only stock passes these:", *lost]))
    print("No test failed unexpectedly on our server.")


if __name__ == "__main__":
    main()
