"""Stored files of every version. Each real step has a test here, on what the earlier release wrote."""

import importlib
import json
import pkgutil
from pathlib import Path
from typing import ClassVar, Literal

import pytest
from pydantic import BaseModel

import llama_suffix
from llama_suffix.core import migrations
from llama_suffix.core.errors import Failure
from llama_suffix.core.reading import Strict, load_json, load_toml


class Note(Strict):
    format_name: ClassVar[str] = "note"
    version: Literal[3] = 3
    words: list[str]


@pytest.fixture
def steps(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(migrations.STEPS, ("note", 1), lambda old: {"text": old["title"]})
    monkeypatch.setitem(migrations.STEPS, ("note", 2), lambda old: {"words": old["text"].split()})


def load(folder: Path, kind: str, document: dict[str, object]) -> Note:
    path = folder / f"note.{kind}"
    toml = "".join(f"{key} = {json.dumps(value)}\n" for key, value in document.items())
    path.write_text(written := toml if kind == "toml" else json.dumps(document))
    note = (load_toml if kind == "toml" else load_json)(Note, path)
    assert path.read_text() == written
    return note


@pytest.mark.usefixtures("steps")
@pytest.mark.parametrize("kind", ["json", "toml"])
class TestLoading:
    @pytest.mark.parametrize(
        "document",
        [
            {"title": "a b"},
            {"version": 1, "title": "a b"},
            {"version": 2, "text": "a b"},
            {"version": 3, "words": ["a", "b"]},
        ],
    )
    def test_every_version_reads_alike(self, tmp_path: Path, kind: str, document: dict[str, object]) -> None:
        assert load(tmp_path, kind, document) == Note(words=["a", "b"])

    @pytest.mark.parametrize(
        ("version", "cause"),
        [
            (4, "from a newer release: it has version 4"),
            ("1", "in quotes"),
            (0, "not a whole number"),
            (True, "not a whole number"),
            (1.5, "not a whole number"),
            (1, "damaged"),
        ],
    )
    def test_a_refusal_has_the_true_cause(self, tmp_path: Path, kind: str, version: object, cause: str) -> None:
        with pytest.raises(Failure, match=cause) as refusal:
            load(tmp_path, kind, {"version": version, "words": []})
        assert f"note.{kind}" in refusal.value.cause
        assert ("newer" in refusal.value.cause) == (version == 4)


def test_every_format_has_a_step_from_each_earlier_version() -> None:
    needed = set()
    for module in pkgutil.walk_packages(llama_suffix.__path__, "llama_suffix."):
        for model in vars(importlib.import_module(module.name)).values():
            if isinstance(model, type) and issubclass(model, BaseModel) and "version" in model.model_fields:
                earlier = range(1, model.model_fields["version"].default)
                needed |= {(getattr(model, "format_name", model.__name__), version) for version in earlier}
    assert needed == set(migrations.STEPS)
