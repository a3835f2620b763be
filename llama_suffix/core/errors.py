"""The one kind of error that users are meant to see, and how its next step names this tool."""

import os

INTERRUPTED = 130
# As the user started it. bootstrap.py and the `llama-suffix` script set this, and our children must not inherit it.
PROGRAM = os.environ.pop("LLAMA_SUFFIX_PROGRAM", "invoke")


class Failure(Exception):
    """An expected failure: its cause, and what to do next."""

    def __init__(self, cause: str, next_step: str = "", *, exit_code: int = 1) -> None:
        super().__init__(cause)
        self.cause = cause
        self.next_step = next_step
        self.exit_code = exit_code


def says_disk_full(output: str) -> bool:
    signs = ("No space left on device", "not enough space on the disk", "Disk quota exceeded", "Out of diskspace")
    return any(sign in output for sign in signs)


def disk_full(where: object) -> Failure:
    return Failure(
        f"The disk is full ({where}).",
        "Free some space, or set build.work_dir in fork.local.toml to another disk, and run the command again.",
    )
