"""What we need to know of a GGUF file before a server loads it."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from llama_suffix.core import console, fingerprints
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import write_atomic
from llama_suffix.core.project import cache_dir
from llama_suffix.core.reading import load_json

_PIECES, _PIECE_BYTES = 32, 1 << 20


class ModelFacts(BaseModel):
    version: Literal[1] = 1
    fingerprint: str
    has_mtp: bool | None  # None: the header could not be read
    context: int | None
    as_draft: str | None  # the drafter that the server infers when this is the draft model


def model_facts(path: Path) -> ModelFacts:
    if not path.is_file():
        raise Failure(
            f"The model {path} {'is not a file' if path.exists() else 'does not exist'}.", "Name a GGUF file."
        )
    fingerprint = _fingerprint(path)
    # Reading a large vocabulary takes many seconds, so the answer is kept.
    kept = cache_dir() / "model-facts" / f"{fingerprint}.json"
    with suppress(Failure):
        return load_json(ModelFacts, kept)
    try:
        facts = _read(path, fingerprint)
    except (ValueError, LookupError, OverflowError, MemoryError) as error:
        # Only a warning, since the server may know a tensor type that the gguf package does not.
        console.warn(f"{path} looks damaged, or is not a GGUF file ({error}).")
        return ModelFacts(fingerprint=fingerprint, has_mtp=None, context=None, as_draft=None)
    write_atomic(kept, facts.model_dump_json())
    return facts


def _fingerprint(path: Path) -> str:
    """The size and evenly spaced pieces, since hashing 30 GB would take a minute of every command."""
    size = path.stat().st_size
    pieces = [str(size).encode()]
    with path.open("rb") as stream:
        for piece in range(_PIECES):
            stream.seek(max(size - _PIECE_BYTES, 0) * piece // (_PIECES - 1))
            pieces.append(stream.read(_PIECE_BYTES))
    return fingerprints.of_bytes(pieces)


def _read(path: Path, fingerprint: str) -> ModelFacts:
    from gguf import GGUFReader

    reader = GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()

    def number(key: str) -> int:
        return int(reader.fields[key].contents()) if key in reader.fields else 0

    names = {tensor.name for tensor in reader.tensors}
    # Some conversions keep the key and drop the head. In a split model the head lies in another file.
    has_tensors = number("split.count") > 1 or any(".nextn." in name for name in names)
    as_draft = "draft-mtp" if any(name.endswith(".nextn.eh_proj.weight") for name in names) else None
    if architecture == "dflash":
        as_draft = "draft-dspark" if "markov_w1.weight" in names else "draft-dflash"
    return ModelFacts(
        fingerprint=fingerprint,
        as_draft=as_draft,
        has_mtp=number(f"{architecture}.nextn_predict_layers") > 0 and has_tensors,
        context=number(f"{architecture}.context_length") or None,
    )
