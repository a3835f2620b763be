"""Putting an entry into a llama-swap config and taking it out, with every other byte left as it is."""

import json
import os
import re
import shutil
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from llama_suffix.core import fingerprints
from llama_suffix.core.command_line import blanked
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.files import appearing
from llama_suffix.swap.config import masked, parse, section, strings
from llama_suffix.swap.edits import Edit, applied, smallest
from llama_suffix.swap.scalars import edited_scalar

_BOM = "\ufeff"
_ABSENT = object()


@dataclass
class ConfigFile:
    """One file's text. Each edit is parsed again, and must have changed only what it meant to."""

    path: Path
    original: bytes
    text: str
    fields_set: dict[str, list[str]] = field(default_factory=dict)  # by entry

    @classmethod
    def read(cls, path: Path) -> "ConfigFile":
        original = path.read_bytes()
        return cls(path, original, original.decode().removeprefix(_BOM))

    @property
    def content(self) -> bytes:
        return (_BOM * self.original.startswith(_BOM.encode()) + self.text).encode()

    @property
    def is_changed(self) -> bool:
        return self.content != self.original

    def add_entry(self, id: str, fields: dict[str, Any], text: str) -> None:
        key, models = self._pair(["models"])
        if not isinstance(models, MappingNode) or models.flow_style:
            raise self._unusual()
        # The top of the section is the one place that is not inside another entry's text or comments.
        at = self._line_end(key.end_mark.index)
        expected = self._document()
        expected["models"][id] = fields
        self._replace(at, at, self._indented(text, models), expected)

    def remove_entry(self, id: str) -> None:
        expected = self._document()
        mark = seal(id, expected["models"].pop(id))
        ours = rf"(?ms)^ *# llama-suffix alias v1 begin {mark}\b.*?^ *# llama-suffix alias end {mark}[^\n]*\n?"
        if not (block := re.search(ours, self.text)):
            raise Failure(
                f"{self.path} has an entry {id!r} that `{PROGRAM} alias` did not write, or that was edited since.",
                "It stays as it is. Choose another name with --id.",
            )
        self._replace(block.start(), block.end(), "", expected)

    def set_fields(self, id: str, fields: dict[str, Any]) -> None:
        for name, value in fields.items():
            self._set_field(id, name, value, self._field_text(id, name, value))

    def edit_cmd(self, id: str, edits: Sequence[Edit]) -> None:
        """One that comes from an anchor becomes the entry's own."""
        old = self._document()["models"][id]["cmd"]
        if node := self.own(id, "cmd"):
            self._edit(node, edits, ["models", id, "cmd"], applied(old, edits))
            self.fields_set.setdefault(id, []).insert(0, "cmd")
        else:
            self.set_fields(id, {"cmd": applied(old, edits)})

    def set_env(self, id: str, items: Sequence[str | None]) -> None:
        """None takes an item out."""
        old = strings(self._document()["models"][id].get("env"))
        if list(items) == old:
            return None
        if not self.own(id, "env"):
            return self.set_fields(id, {"env": list(filter(None, items))})
        for place, item in reversed(list(enumerate(items))):
            node = self._pair(["models", id, "env"])[1].value[place]
            if item is None:
                self._remove_item(["models", id, "env"], place)
            elif item != old[place]:
                self._edit(node, [smallest(old[place], item)], ["models", id, "env", place], item)
        return self.fields_set.setdefault(id, []).insert(0, "env")

    def own(self, id: str, name: str) -> Node | None:
        """An alias gives the node of its anchor, which lies further up."""
        pairs = (pair for pair in self._entry(id)[1].value if pair[0].value == name)
        return next((node for key, node in pairs if node.start_mark.index > key.end_mark.index), None)

    def _edit(self, node: Node, edits: Sequence[Edit], keys: Sequence[Any], wanted: str) -> None:
        """Only the spaces between the words may turn out otherwise than `wanted` has them."""
        start, end, expected = node.start_mark.index, node.end_mark.index, self._document()
        new = edited_scalar(self.text[start:end], node.value, edits, self._newline)
        with suppress(Failure, LookupError, TypeError, AttributeError):
            result: Any = reduce(getitem, keys, parse(self.text[:start] + new + self.text[end:], self.path))
            if blanked(result).split() == blanked(wanted).split():
                reduce(getitem, keys[:-1], expected)[keys[-1]] = result
        self._replace(start, end, new, expected)

    def take_fields(self, id: str, names: Sequence[str], earlier: "ConfigFile") -> None:
        """Write them as `earlier` has them, to the byte."""
        for name in reversed(names):
            value = section(earlier._document(), "models", id).get(name, _ABSENT)
            start, end = earlier._field_span(id, name)
            try:
                self._set_field(id, name, value, earlier.text[start:end])
            except Failure:  # the file was indented anew, or an anchor is gone
                self._set_field(id, name, value, self._field_text(id, name, value))

    def _set_field(self, id: str, name: str, value: object, text: str) -> None:
        start, end = self._field_span(id, name)
        expected = self._document()
        fields = expected["models"][id] | {name: value}
        expected["models"][id] = {key: each for key, each in fields.items() if each is not _ABSENT}
        is_followed = bool(text) and not text.endswith("\n") and end < len(self.text)
        self._replace(start, end, text + self._newline * is_followed, expected)
        self.fields_set.setdefault(id, []).insert(0, name)

    def seal_of(self, id: str, names: Sequence[str]) -> str:
        fields = section(self._document(), "models", id)
        return seal(id, {name: fields.get(name) for name in names})

    def _field_text(self, id: str, name: str, value: object) -> str:
        if value is _ABSENT:
            return ""
        if isinstance(value, str) and value.endswith("\n"):
            text = f"{name}: |\n{textwrap.indent(value, '  ')}"
        else:
            text = f"{name}: {quoted(value)}\n"
        return self._indented(text, self._entry(id)[1])

    def _indented(self, text: str, parent: MappingNode) -> str:
        return textwrap.indent(text, " " * parent.value[0][0].start_mark.column).replace("\n", self._newline)

    def _field_span(self, id: str, name: str) -> tuple[int, int]:
        """Whole lines. A field that is missing, or comes from an anchor, has an empty span at the entry's top."""
        entry_key, entry = self._entry(id)
        key = next((key for key, _ in entry.value if key.value == name), None)
        if key is None:
            return (self._line_end(entry_key.end_mark.index),) * 2
        column = key.start_mark.column
        deeper = rf"(?:(?:[ \t]*(?:#.*)?\r?\n)*(?: {{{column}}}- | {{{column + 1}}}[ \t]*\S).*\n?)*"
        # Quotes and brackets may close at the margin. A block list, or nothing, ends only after the next comments.
        value = self.own(id, name)
        last = value if value and value.value and getattr(value, "flow_style", True) else key
        end = len(self.text[: last.end_mark.index].rstrip())
        rest = re.compile(rf".*\n?{deeper}").match(self.text, end)
        return key.start_mark.index - column, rest.end() if rest else end

    def _entry(self, id: str) -> tuple[Node, MappingNode]:
        key, entry = self._pair(["models", id])
        if not isinstance(entry, MappingNode) or entry.flow_style or entry.start_mark.index < key.start_mark.index:
            raise self._unusual()
        return key, entry

    def add_member(self, group: Sequence[str], id: str, *, after: str) -> None:
        members, neighbour = self._member(group, after)
        expected = self._document()
        names = section(expected, *group)["members"]
        names.insert([str(name) for name in names].index(after) + 1, id)
        if members.flow_style:
            at, addition = neighbour.end_mark.index, f", {quoted(id)}"
        else:
            at = self._line_end(neighbour.end_mark.index)
            line = self.text[neighbour.start_mark.index - neighbour.start_mark.column :]
            item = " " * line.find("-") + f"- {quoted(id)}"
            addition = item + self._newline if self.text[at - 1] == "\n" else self._newline + item
        self._replace(at, at, addition, expected)

    def remove_member(self, group: Sequence[str], id: str) -> None:
        members, ours = self._member(group, id)
        self._remove_item([*group, "members"], members.value.index(ours))

    def _remove_item(self, keys: Sequence[str], place: int) -> None:
        items, expected = self._pair(keys)[1], self._document()
        item = items.value[place]
        start, end = item.start_mark.index, item.end_mark.index
        is_flow = isinstance(items, SequenceNode) and items.flow_style
        parent = section(expected, *keys[:-1])
        del parent[keys[-1]][place]
        if not (is_flow or parent[keys[-1]]):
            parent[keys[-1]] = None
        if is_flow and place:
            start = self.text.rfind(",", items.start_mark.index, start)
        elif is_flow:
            end = items.value[1].start_mark.index if items.value[1:] else end
        else:
            start, end = start - item.start_mark.column, self._line_end(end)
            start -= 0 if self.text[end - 1] == "\n" else len(self._newline)
        self._replace(start, end, "", expected)

    def require_writable(self) -> None:
        if not os.access(self.path, os.W_OK):
            raise Failure(f"{self.path} is read-only.", "Make it writable, or make the change yourself.")

    def require_untouched(self) -> None:
        if self.path.read_bytes() != self.original:
            raise Failure(f"{self.path} changed while the command was waiting, so it was left alone.", "Run it again.")

    def back_up(self) -> Path:
        """Its name is none that llama-swap's -config-dir picks up."""
        target = self.path.resolve()
        backup = target.with_name(f"{target.name}.{datetime.now():%Y%m%d-%H%M%S.%f}.bak")
        self.write(self.original, backup)
        return backup

    def write(self, content: bytes, to: Path | None = None) -> None:
        """Whole or not at all, and with this file's owner and permissions, since a config may hold keys."""
        own = self.path.resolve()
        # One name for all drafts, so that the next write removes what a kill has left.
        with appearing(to or own, draft_name=f"{own.name}.partial") as draft:
            draft.touch(0o600, exist_ok=False)
            with draft.open("wb") as stream:
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
            if hasattr(os, "chown"):
                os.chown(draft, own.stat().st_uid, own.stat().st_gid)
            shutil.copymode(own, draft)

    @property
    def _newline(self) -> str:
        return "\r\n" if "\r\n" in self.text else "\n"

    def _document(self) -> dict[str, Any]:
        return parse(self.text, self.path)

    def _pair(self, keys: Sequence[str]) -> tuple[Node, Node]:
        if re.search("\r(?!\n)", self.text):
            raise Failure(f"{self.path} has lines that end in CR alone.", "Save it with LF or CRLF.")
        key = node = YAML(typ="safe", pure=True).compose(masked(self.text))
        for name in keys:
            pairs = [pair for pair in node.value if pair[0].value == name] if isinstance(node, MappingNode) else []
            if not pairs:
                raise self._unusual()
            key, node = pairs[0]
        return key, node

    def _member(self, group: Sequence[str], id: str) -> tuple[SequenceNode, Node]:
        _, members = self._pair([*group, "members"])
        if not isinstance(members, SequenceNode) or not (found := [each for each in members.value if each.value == id]):
            raise self._unusual()
        return members, found[0]

    def _line_end(self, index: int) -> int:
        return self.text.find("\n", index) + 1 or len(self.text)

    def _replace(self, start: int, end: int, new: str, expected: dict[str, Any]) -> None:
        edited = self.text[:start] + new + self.text[end:]
        with suppress(Failure):
            if parse(edited, self.path) == expected:
                self.text = edited
                return
        raise self._unusual()

    def _unusual(self) -> Failure:
        return Failure(
            f"{self.path} is laid out in a way that cannot be edited safely, so it was left alone.",
            f"Give the entry a plain block that no other shares, or add what `{PROGRAM} alias` prints yourself.",
        )


def quoted(value: object) -> str:
    """JSON is YAML, and leaves no doubt about a value's type."""
    return json.dumps(value, ensure_ascii=False, default=str)


def seal(id: str, fields: object) -> str:
    return fingerprints.of_values(id, json.dumps(fields, sort_keys=True, default=str))[:12]
