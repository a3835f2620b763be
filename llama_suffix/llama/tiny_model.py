"""A 16 MB random-weight model of the qwen35 architecture: hybrid recurrent layers and one MTP head.

It speaks no language, but gives real partial acceptance, checkpoints and replays. The output head maps each
word to a fixed successor. The trunk disturbs that map by context and the MTP head does not, so the head is
right most of the time.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from llama_suffix.core.files import appearing, locked
from llama_suffix.core.project import cache_dir

EMBD, FF, HEADS, HEAD, WORDS = 256, 512, 4, 64, 1021
RECURRENT_LAYERS, MTP_LAYER = (0, 1, 2), 4
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *(f"\u2581w{n}" for n in range(WORDS))]
_FIXED_TOKENS = len(TOKENS) - WORDS


@dataclass(frozen=True)
class Shape:
    """The tiny model's, unless a test or a benchmark needs a larger one."""

    embd: int = EMBD
    ff: int = FF
    vocabulary: int = len(TOKENS)
    words: range = range(_FIXED_TOKENS, len(TOKENS))  # the tokens that it generates
    tied: bool = False  # the embeddings serve as the output matrix
    state: int = 32  # the size of a recurrent head
    key_heads: int = 4
    value_heads: int = 4


def tiny_model(weights: str = "F32") -> Path:
    """The model's file in the per-user cache, written on first use. `weights` is a ggml type, such as Q8_0."""
    path = cache_dir() / "models" / ("tiny-mtp-1.gguf" if weights == "F32" else f"tiny-mtp-1-{weights}.gguf")
    with locked(path.with_suffix(".lock"), "the tiny model"):
        if not path.exists():
            with appearing(path) as draft:
                write_model(draft, weights, Shape())
    return path


def write_model(path: Path, weights: str, shape: Shape, *, tensors_per_file: int = 0) -> None:
    out = gguf.GGUFWriter(path, "qwen35", split_max_tensors=tensors_per_file)
    _add_metadata(out, shape)
    for name, values in _tensors(shape):
        kind = gguf.GGMLQuantizationType[weights if values.ndim == 2 and "conv1d" not in name else "F32"]
        out.add_tensor(name, gguf.quantize(values.astype(np.float32), kind), raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def _add_metadata(out: gguf.GGUFWriter, shape: Shape) -> None:
    out.add_name("tiny-mtp")
    out.add_context_length(8192)
    out.add_embedding_length(shape.embd)
    out.add_feed_forward_length(shape.ff)
    out.add_block_count(MTP_LAYER + 1)
    out.add_nextn_predict_layers(1)
    out.add_head_count(HEADS)
    out.add_head_count_kv(HEADS)
    out.add_key_length(HEAD)
    out.add_value_length(HEAD)
    out.add_layer_norm_rms_eps(1e-6)
    out.add_rope_dimension_count(HEAD)
    out.add_rope_dimension_sections([11, 11, 10, 0])
    out.add_ssm_conv_kernel(4)
    out.add_ssm_state_size(shape.state)
    out.add_ssm_inner_size(shape.state * shape.value_heads)
    out.add_ssm_time_step_rank(shape.value_heads)
    out.add_ssm_group_count(shape.key_heads)
    kind, words = gguf.TokenType, shape.vocabulary - _FIXED_TOKENS
    out.add_tokenizer_model("llama")
    out.add_token_list([*TOKENS[:_FIXED_TOKENS], *(f"\u2581w{n}" for n in range(words))])
    out.add_token_scores([0.0] * (_FIXED_TOKENS + words))
    out.add_token_types([kind.UNKNOWN, kind.CONTROL, kind.CONTROL] + [kind.BYTE] * 256 + [kind.NORMAL] * words)
    out.add_unk_token_id(0)
    out.add_bos_token_id(1)
    out.add_eos_token_id(2)


def _tensors(shape: Shape) -> Iterator[tuple[str, NDArray[Any]]]:
    rng, embd, heads = np.random.default_rng(0), shape.embd, shape.value_heads
    inner, convolved = shape.state * heads, shape.state * (heads + 2 * shape.key_heads)

    def dense(rows: int, columns: int, scale: float = 1.0) -> Any:
        return rng.standard_normal((rows, columns)) * scale / np.sqrt(columns)

    used = rng.standard_normal((_FIXED_TOKENS + len(shape.words), embd))
    embeddings, head = np.zeros((2, shape.vocabulary, embd), dtype=np.float32)
    embeddings[[*range(_FIXED_TOKENS), *shape.words]] = used
    head[shape.words] = rng.permutation(used[_FIXED_TOKENS:]) / np.sqrt(embd)
    yield "token_embd.weight", embeddings
    if not shape.tied:
        yield "output.weight", head
    yield "output_norm.weight", np.ones(embd)
    for layer in range(MTP_LAYER + 1):
        at, disturb = f"blk.{layer}", 0.0 if layer == MTP_LAYER else 2.0
        yield f"{at}.attn_norm.weight", np.ones(embd)
        yield f"{at}.post_attention_norm.weight", np.ones(embd)
        yield f"{at}.ffn_gate.weight", dense(shape.ff, embd)
        yield f"{at}.ffn_up.weight", dense(shape.ff, embd)
        yield f"{at}.ffn_down.weight", dense(embd, shape.ff, disturb)
        if layer in RECURRENT_LAYERS:
            yield f"{at}.attn_qkv.weight", dense(convolved, embd)
            yield f"{at}.attn_gate.weight", dense(inner, embd)
            yield f"{at}.ssm_conv1d.weight", dense(convolved, 4)
            yield f"{at}.ssm_dt.bias", np.ones(heads)
            yield f"{at}.ssm_a", -np.ones(heads)
            yield f"{at}.ssm_beta.weight", dense(heads, embd)
            yield f"{at}.ssm_alpha.weight", dense(heads, embd)
            yield f"{at}.ssm_norm.weight", np.ones(shape.state)
            yield f"{at}.ssm_out.weight", dense(embd, inner, disturb)
        else:
            yield f"{at}.attn_q.weight", dense(2 * HEADS * HEAD, embd)
            yield f"{at}.attn_k.weight", dense(HEADS * HEAD, embd)
            yield f"{at}.attn_v.weight", dense(HEADS * HEAD, embd)
            yield f"{at}.attn_q_norm.weight", np.ones(HEAD)
            yield f"{at}.attn_k_norm.weight", np.ones(HEAD)
            yield f"{at}.attn_output.weight", dense(embd, HEADS * HEAD, disturb)
    yield f"blk.{MTP_LAYER}.nextn.eh_proj.weight", np.eye(embd, 2 * embd)
    yield f"blk.{MTP_LAYER}.nextn.enorm.weight", np.ones(embd)
    yield f"blk.{MTP_LAYER}.nextn.hnorm.weight", np.ones(embd)
