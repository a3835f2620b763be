"""Tiny block drafters of the DFlash family, for the tiny models.

Each word of those models has a usual successor. A place in the block averages the embeddings in its sliding window,
finds the oldest word among them, and counts on from that. The block's own tokens have no embedding, so a draft is right
only if the server has put the right rows of the target into the drafter's memory.
"""

import gguf
import numpy as np

from llama_suffix.llama.tiny_model import EMBD, TOKENS

from support.tiny_variants import FIRST_WORD

BLOCK = 4
WINDOW = BLOCK + 1  # the last place of a block still sees the word before the block
CANDIDATES = 4  # of DFlash2, for each place


def write_block_drafter(path, target, kind="dflash", words=None):
    """`kind` is dflash, dflash2 or dspark. With `words`, only those tokens are drafted."""
    out = gguf.GGUFWriter(path, "dflash")
    _add_shape(out)
    identity, zeros = np.eye(EMBD), np.zeros((EMBD, EMBD))
    weights = {"token_embd": np.zeros((len(TOKENS), EMBD)), "output": _head(target)}
    weights |= dict.fromkeys(("fc", "blk.0.attn_v", "blk.0.attn_output"), identity)
    weights |= {f"blk.0.{name}": zeros for name in ("attn_q", "attn_k", "ffn_gate", "ffn_up", "ffn_down")}
    norms = ("enc.output", "output", "blk.0.attn", "blk.0.attn_q", "blk.0.attn_k", "blk.0.ffn")
    weights |= {f"{name}_norm": np.ones(EMBD) for name in norms}
    if words:
        out.add_tensor("d2t", np.array(words, dtype=np.int64))
        weights["output"] = weights["output"][words]

    # The heads of the other kinds add nothing to the logits.
    per_token = np.zeros((len(TOKENS), 2))
    if kind == "dflash2":
        sizes = {"conv_kernel_size": 1, "conv_group_size": EMBD, "selector_rank": 2, "selector_top_k": CANDIDATES}
        for key, size in sizes.items():
            out.add_uint32(f"dflash.{key}", size)
        weights |= {"selector_predecessor": per_token, "selector_successor": per_token, "selector_hidden": zeros[:2]}
        for part in ("attn", "ffn"):
            out.add_tensor(f"blk.0.{part}_conv_base", np.ones((2, 1, EMBD), dtype=np.float32))
            weights[f"blk.0.{part}_conv_proj"] = zeros[:2]
    if kind == "dspark":
        out.add_bool("dflash.sample_from_anchor", False)
        weights |= {"markov_w1": per_token, "markov_w2": per_token, "conf_proj": np.zeros((1, EMBD + 2))}

    for name, values in weights.items():
        out.add_tensor(f"{name}.weight", values.astype(np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


def _add_shape(out):
    out.add_context_length(8192)
    out.add_embedding_length(EMBD)
    out.add_feed_forward_length(EMBD)
    out.add_block_count(1)
    out.add_head_count(1)
    out.add_layer_norm_rms_eps(1e-6)
    out.add_sliding_window(WINDOW)
    out.add_sliding_window_pattern([True])
    out.add_uint32("dflash.block_size", BLOCK)
    out.add_array("dflash.target_layers", [0])  # the input of the first layer is the embedding
    out.add_tokenizer_model("llama")
    out.add_token_list(TOKENS)
    out.add_mask_token_id(0)


def _head(target):
    tensors = {each.name: each.data for each in gguf.GGUFReader(target).tensors}
    embeddings = tensors["token_embd.weight"]
    successor = (embeddings @ tensors["output.weight"].T).argmax(axis=1)
    head = np.zeros_like(embeddings)
    for before in range(FIRST_WORD, len(TOKENS)):
        oldest = drafted = successor[before]
        for _ in range(WINDOW - 1):
            drafted = successor[drafted]
        head[drafted] = embeddings[oldest] - embeddings[before]
    return head
