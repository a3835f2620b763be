"""The files that go with each branch: the user's commit message and description, and our fact sheet."""

from dataclasses import dataclass
from pathlib import Path

from llama_suffix.core.errors import Failure
from llama_suffix.core.files import write_atomic
from llama_suffix.core.reading import read_text
from llama_suffix.core.templates import render
from llama_suffix.pr.contribution_rules import message_problems

_BLANK_MESSAGE = """\
# Write this branch's commit message here yourself: upstream closes pull requests with model-written messages.
# The first line reads `module : title`. Use ASCII, and disclose the model in an `Assisted-by:` line.
# Lines that start with `# ` are left out.
"""


@dataclass(frozen=True)
class BranchTexts:
    folder: Path

    @property
    def message_file(self) -> Path:
        return self.folder / "message.txt"

    @property
    def description_file(self) -> Path:
        return self.folder / "description.md"

    @property
    def facts_file(self) -> Path:
        return self.folder / "facts.md"

    def _written(self) -> str:
        lines = read_text(self.message_file).split("\n") if self.message_file.exists() else []
        return "\n".join(line.rstrip() for line in lines if line.rstrip() != "#" and line[:2] != "# ").strip()

    def has_users_words(self, pr_template: bytes) -> bool:
        described = self.description_file.exists() and self.description_file.read_bytes() != pr_template
        return described or bool(self._written())

    def message(self) -> str | None:
        message = self._written()
        if message and (problems := message_problems(message)):
            raise Failure(f"{self.message_file}: {'; '.join(problems)}.", "Correct the message.")
        return message or None

    def write_description(self, pr_template: bytes) -> None:
        if not self.description_file.exists():
            write_atomic(self.description_file, pr_template)

    def write(self, templates: Path, pr_template: bytes, facts: dict[str, object]) -> None:
        self.write_description(pr_template)
        if not self.message_file.exists():
            write_atomic(self.message_file, _BLANK_MESSAGE)
        write_atomic(self.facts_file, render(templates / "pr-facts.md.j2", facts))
