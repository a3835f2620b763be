"""Two more tiny models, for the cases that the hybrid one cannot show."""

import gguf
import numpy as np

from llama_suffix.llama.tiny_model import EMBD, TOKENS, WORDS

FIRST_WORD, END = len(TOKENS) - WORDS, 2
# The counter counts from any word upwards. The first CYCLE words form a ring; the others run to the end token.
CYCLE = 200
LAST_WORD = len(TOKENS) - 1


def ring(start, count):
    return [FIRST_WORD + (start + n) % CYCLE for n in range(count)]


def write_counter(path, distraction=0.0):
    """A plain attention model, so that its context can shift. Only `distraction` makes it heed earlier tokens."""
    out = gguf.GGUFWriter(path, "llama")
    out.add_context_length(8192)
    out.add_embedding_length(EMBD)
    out.add_feed_forward_length(32)
    out.add_block_count(1)
    out.add_head_count(4)
    out.add_layer_norm_rms_eps(1e-6)
    out.add_tokenizer_model("llama")
    out.add_token_list(TOKENS)
    out.add_token_scores([0.0] * len(TOKENS))
    kind = gguf.TokenType
    out.add_token_types([kind.UNKNOWN, kind.CONTROL, kind.CONTROL] + [kind.BYTE] * 256 + [kind.NORMAL] * WORDS)

    rng = np.random.default_rng(0)
    embeddings = rng.standard_normal((len(TOKENS), EMBD))
    head = np.zeros_like(embeddings)
    for word in range(FIRST_WORD, len(TOKENS)):
        head[{FIRST_WORD + CYCLE - 1: FIRST_WORD, LAST_WORD: END}.get(word, word + 1)] = embeddings[word]
    tensors = {"token_embd": embeddings, "output": head}
    tensors |= {name: np.ones(EMBD) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")}
    scale = distraction / np.sqrt(EMBD)
    tensors |= {f"blk.0.attn_{name}": scale * rng.standard_normal((EMBD, EMBD)) for name in ("q", "k", "v", "output")}
    tensors |= {f"blk.0.ffn_{name}": np.zeros((32, EMBD)) for name in ("gate", "up")}
    tensors |= {"blk.0.ffn_down": np.zeros((EMBD, 32))}
    return _finish(out, {f"{name}.weight": values for name, values in tensors.items()}, path)


def write_projector(path):
    """A random vision encoder for the hybrid model. As with Qwen's own, an image has more tokens than positions."""
    width, patch = 64, 4
    out = gguf.GGUFWriter(path, "clip")
    out.add_string("clip.projector_type", "qwen3vl_merger")
    out.add_bool("clip.has_vision_encoder", True)
    sizes = {"embedding_length": width, "feed_forward_length": width, "block_count": 1, "attention.head_count": 2}
    for key, value in (sizes | {"projection_dim": EMBD, "image_size": 8 * patch, "patch_size": patch}).items():
        out.add_uint32(f"clip.vision.{key}", value)
    out.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for key in ("image_mean", "image_std"):
        out.add_array(f"clip.vision.{key}", [0.5] * 3)

    shapes = {"v.patch_embd.weight.1": (width, 3, patch, patch), "v.position_embd.weight": (64, width)}
    layers = {"v.patch_embd": (width, 3, patch, patch), "mm.0": (4 * width, 4 * width), "mm.2": (EMBD, 4 * width)}
    layers |= {"v.blk.0.attn_qkv": (3 * width, width), "v.blk.0.ln1": (width,), "v.blk.0.ln2": (width,)}
    layers |= {f"v.blk.0.{name}": (width, width) for name in ("attn_out", "ffn_up", "ffn_down")}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    return _finish(out, {name: 0.1 * rng.standard_normal(shape) for name, shape in shapes.items()}, path)


def _finish(out, tensors, path):
    for name, values in tensors.items():
        out.add_tensor(name, values.astype(np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path
