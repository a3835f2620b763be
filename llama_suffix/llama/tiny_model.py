"""A 16 MB random-weight model of the qwen35 architecture: hybrid recurrent layers and one MTP head.

It speaks no language, but gives real partial acceptance, checkpoints and replays. The output head maps each
word to a fixed successor. The trunk disturbs that map by context and the MTP head does not, so the head is
right most of the time.
"""

from pathlib import Path

import gguf
import numpy as np
from numpy.typing import ArrayLike

from llama_suffix.core.files import appearing, locked
from llama_suffix.core.project import cache_dir

EMBD, FF, HEADS, HEAD, INNER, STATE, WORDS = 256, 512, 4, 64, 128, 32, 1021
RECURRENT_LAYERS, MTP_LAYER = (0, 1, 2), 4
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *(f"\u2581w{n}" for n in range(WORDS))]


def tiny_model(weights: str = "F32") -> Path:
    """The model's file in the per-user cache, written on first use. `weights` is a ggml type, such as Q8_0."""
    path = cache_dir() / "models" / ("tiny-mtp-1.gguf" if weights == "F32" else f"tiny-mtp-1-{weights}.gguf")
    with locked(path.with_suffix(".lock"), "the tiny model"):
        if not path.exists():
            with appearing(path) as draft:
                _write_model(draft, gguf.GGMLQuantizationType[weights])
    return path


def _write_model(path: Path, matrix_type: gguf.GGMLQuantizationType) -> None:
    out = gguf.GGUFWriter(path, "qwen35")
    _add_shape(out)
    _add_vocabulary(out)
    _Weights(out, matrix_type).add_all()
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def _add_shape(out: gguf.GGUFWriter) -> None:
    out.add_name("tiny-mtp")
    out.add_context_length(8192)
    out.add_embedding_length(EMBD)
    out.add_feed_forward_length(FF)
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
    out.add_ssm_state_size(STATE)
    out.add_ssm_inner_size(INNER)
    out.add_ssm_time_step_rank(4)
    out.add_ssm_group_count(4)


def _add_vocabulary(out: gguf.GGUFWriter) -> None:
    kind = gguf.TokenType
    out.add_tokenizer_model("llama")
    out.add_token_list(TOKENS)
    out.add_token_scores([0.0] * len(TOKENS))
    out.add_token_types([kind.UNKNOWN, kind.CONTROL, kind.CONTROL] + [kind.BYTE] * 256 + [kind.NORMAL] * WORDS)
    out.add_unk_token_id(0)
    out.add_bos_token_id(1)
    out.add_eos_token_id(2)


class _Weights:
    def __init__(self, out: gguf.GGUFWriter, matrix_type: gguf.GGMLQuantizationType) -> None:
        self.out = out
        self.matrix_type = matrix_type
        self.rng = np.random.default_rng(0)

    def put(self, name: str, values: ArrayLike) -> None:
        floats = np.asarray(values, dtype=np.float32)
        is_matrix = floats.ndim == 2 and "conv1d" not in name
        kind = self.matrix_type if is_matrix else gguf.GGMLQuantizationType.F32
        self.out.add_tensor(name, gguf.quantize(floats, kind), raw_dtype=kind)

    def dense(self, name: str, rows: int, columns: int, scale: float = 1.0) -> None:
        self.put(f"{name}.weight", self.rng.standard_normal((rows, columns)) * scale / np.sqrt(columns))

    def norm(self, name: str, size: int = EMBD) -> None:
        self.put(f"{name}.weight", np.ones(size))

    def add_all(self) -> None:
        embeddings = self.rng.standard_normal((len(TOKENS), EMBD))
        head = np.zeros_like(embeddings)
        head[-WORDS:] = self.rng.permutation(embeddings[-WORDS:]) / np.sqrt(EMBD)
        self.put("token_embd.weight", embeddings)
        self.put("output.weight", head)
        self.norm("output_norm")
        for layer in range(MTP_LAYER + 1):
            at, disturb = f"blk.{layer}", 0.0 if layer == MTP_LAYER else 2.0
            self.norm(f"{at}.attn_norm")
            self.norm(f"{at}.post_attention_norm")
            self.dense(f"{at}.ffn_gate", FF, EMBD)
            self.dense(f"{at}.ffn_up", FF, EMBD)
            self.dense(f"{at}.ffn_down", EMBD, FF, disturb)
            (self.recurrent if layer in RECURRENT_LAYERS else self.attention)(at, disturb)
        self.put(f"blk.{MTP_LAYER}.nextn.eh_proj.weight", np.eye(EMBD, 2 * EMBD))
        self.norm(f"blk.{MTP_LAYER}.nextn.enorm")
        self.norm(f"blk.{MTP_LAYER}.nextn.hnorm")

    def recurrent(self, at: str, disturb: float) -> None:
        self.dense(f"{at}.attn_qkv", 3 * INNER, EMBD)
        self.dense(f"{at}.attn_gate", INNER, EMBD)
        self.dense(f"{at}.ssm_conv1d", 3 * INNER, 4)
        self.put(f"{at}.ssm_dt.bias", np.ones(4))
        self.put(f"{at}.ssm_a", -np.ones(4))
        self.dense(f"{at}.ssm_beta", 4, EMBD)
        self.dense(f"{at}.ssm_alpha", 4, EMBD)
        self.norm(f"{at}.ssm_norm", STATE)
        self.dense(f"{at}.ssm_out", EMBD, INNER, disturb)

    def attention(self, at: str, disturb: float) -> None:
        self.dense(f"{at}.attn_q", 2 * HEADS * HEAD, EMBD)
        self.dense(f"{at}.attn_k", HEADS * HEAD, EMBD)
        self.dense(f"{at}.attn_v", HEADS * HEAD, EMBD)
        self.norm(f"{at}.attn_q_norm", HEAD)
        self.norm(f"{at}.attn_k_norm", HEAD)
        self.dense(f"{at}.attn_output", EMBD, HEADS * HEAD, disturb)
