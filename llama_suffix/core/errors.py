"""The one kind of error that users are meant to see."""

INTERRUPTED = 130


class Failure(Exception):
    """An expected failure: its cause, and what to do next."""

    def __init__(self, cause: str, next_step: str = "", *, exit_code: int = 1) -> None:
        super().__init__(cause)
        self.cause = cause
        self.next_step = next_step
        self.exit_code = exit_code


def disk_full(where: object) -> Failure:
    return Failure(
        f"The disk is full ({where}).",
        "Free some space, or set build.work_dir in fork.local.toml to another disk, and run the command again.",
    )
