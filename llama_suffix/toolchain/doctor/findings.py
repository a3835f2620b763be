"""The results of checks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from llama_suffix.core.errors import Failure

Status = Literal["ok", "warning", "failed", "skipped"]


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    detail: str
    fix: str = ""


class CheckWarning(Failure):
    """A problem that is worth fixing, but does not stop a build."""


@dataclass
class Findings:
    checks: list[Finding] = field(default_factory=list)

    def having(self, status: Status) -> list[Finding]:
        return [finding for finding in self.checks if finding.status == status]

    def check(self, name: str, look: Callable[[], str]) -> bool:
        """Record what `look` saw, or the failure that it raised. True unless it failed."""
        try:
            self.checks.append(Finding(name, "ok", look()))
        except Failure as failure:
            status: Status = "warning" if isinstance(failure, CheckWarning) else "failed"
            self.checks.append(Finding(name, status, failure.cause, failure.next_step))
        return self.checks[-1].status != "failed"

    def skip(self, name: str, reason: str) -> None:
        self.checks.append(Finding(name, "skipped", reason))
