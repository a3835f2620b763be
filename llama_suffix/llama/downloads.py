"""Finds the files that llama-server has downloaded for -hf. It downloads nothing."""

import re
from collections.abc import Mapping
from pathlib import Path

from llama_suffix.llama.flags import DRAFT_MODEL, MTP, Flags

REMOTE = ("--hf-repo", "--hf-file", "--model-url", "--docker-repo")

# In llama.cpp's order.
_CACHES = {"LLAMA_CACHE": "", "HF_HUB_CACHE": "", "HUGGINGFACE_HUB_CACHE": "", "HF_HOME": "hub"}
_CACHES |= {"XDG_CACHE_HOME": "huggingface/hub"}
_NOT_THE_MODEL = re.compile(r"imatrix|mmproj|mtp-|eagle3-|dflash-|dspark-|-(?!00001)\d{5}-of-\d{5}\.gguf")


def downloaded(flags: Flags, env: Mapping[str, str]) -> Flags:
    """The model as -m, and an MTP head that came with it as -md. There are none if the choice is in doubt."""
    repository, _, tag = "".join(flags.values("--hf-repo")[-1:]).partition(":")
    caches = (Path(env[name], rest) for name, rest in _CACHES.items() if env.get(name))
    folder = next(caches, Path.home() / ".cache/huggingface/hub") / f"models--{repository.replace('/', '--')}"
    if not (reference := folder / "refs" / "main").is_file():
        return Flags()
    snapshot = folder / "snapshots" / reference.read_text().strip()
    files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf")]
    models = [name for name in files if not _NOT_THE_MODEL.search(Path(name).name)]
    patterns = [rf"(?i)(^|[-./]){re.escape(each)}[.-]" for each in ([tag] if tag else ["Q4_K_M", "Q8_0"])]
    choices = [[name for name in models if re.search(pattern, name)] for pattern in patterns] + [models] * (not tag)
    chosen = flags.values("--hf-file")[-1:] or next(filter(None, choices), [])
    heads = [name for name in files if "mtp-" in Path(name).name and MTP in flags.drafters]
    found = {"--model": chosen} | ({DRAFT_MODEL: heads} if DRAFT_MODEL not in flags.names else {})
    return Flags(tuple((flag, str(snapshot / names[0])) for flag, names in found.items() if len(names) == 1))
