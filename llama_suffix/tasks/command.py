"""Makes a function a command: the one place where errors become messages and exit codes."""

import errno
import functools
import io
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from invoke.exceptions import Exit
from invoke.tasks import Task

from llama_suffix.errors import INTERRUPTED, Failure, disk_full

Body = Callable[..., None]
Choice = TypeVar("Choice", bound=str)

JSON_HELP = {"json": "Print the result as JSON."}
SOURCE_HELP = {
    "source": "git or archive. By default git, and the archive where git cannot be reached.",
    "mirror": "A mirror's URL or a local clone to use in place of upstream's git.",
}


def command(*, help: dict[str, str] | None = None, **task_options: Any) -> Callable[[Body], "Task[Body]"]:
    """Like Invoke's `task`."""

    def decorate(body: Body) -> "Task[Body]":
        @functools.wraps(body)
        def guarded(*args: Any, **flags: Any) -> None:
            _prepare_process()
            try:
                body(*args, **flags)
            except (Failure, OSError, KeyboardInterrupt) as error:
                failure = _as_failure(error)
                _report(failure, as_json=bool(flags.get("json")))
                raise Exit(code=failure.exit_code) from None

        return Task(guarded, help=dict(help or {}), auto_shortflags=False, **task_options)

    return decorate


def one_of(flag: str, value: str | None, choices: Sequence[Choice]) -> Choice | None:
    chosen = next((choice for choice in choices if choice == value), None)
    if value is not None and chosen is None:
        raise Failure(f"{flag} cannot be {value!r}.", f"Use one of: {', '.join(choices)}.")
    return chosen


def source_kind(value: str | None) -> Literal["git", "archive"] | None:
    kinds: tuple[Literal["git", "archive"], ...] = ("git", "archive")
    return one_of("--source", value, kinds)


def _prepare_process() -> None:
    # Being told to stop unwinds like Ctrl-C, so that children end and state is restored.
    for name in ("SIGTERM", "SIGHUP", "SIGBREAK"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a cp1252 console cannot show every path


def _as_failure(error: BaseException) -> Failure:
    if isinstance(error, Failure):
        return error
    if not isinstance(error, OSError):
        return Failure("Interrupted.", "Run the same command to go on.", exit_code=INTERRUPTED)
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return disk_full(error.filename2 or error.filename or error.strerror)
    return Failure(str(error), "Correct that, and run the command again.")


def _report(failure: Failure, *, as_json: bool) -> None:
    from llama_suffix import console

    console.err.print(f"error: {failure.cause}", style="red")
    if failure.next_step:
        console.note(f"next: {failure.next_step}")
    if as_json:
        console.emit_json({"error": failure.cause, "next": failure.next_step})
