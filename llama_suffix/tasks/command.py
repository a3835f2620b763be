"""Makes a function a command: the one place where errors become messages and exit codes."""

import dataclasses
import errno
import functools
import inspect
import io
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

from invoke.context import Context
from invoke.exceptions import Exit
from invoke.tasks import Task

from llama_suffix.core.errors import INTERRUPTED, Failure, disk_full

Body = Callable[..., None]


def command(
    *, help: dict[str, str] | None = None, iterable: Sequence[str] = (), allows_dry: bool = False, dry_hint: str = ""
) -> Callable[[Body], "Task[Body]"]:
    """Like Invoke's `task`. A parameter whose type is a flag group stands for all the flags of that group.

    Invoke accepts --dry after any command. It is refused unless the command only reads, or asks `is_dry` itself.
    """

    def decorate(body: Body) -> "Task[Body]":
        parameters = inspect.signature(body).parameters.values()
        groups = {each.name: each.annotation for each in parameters if dataclasses.is_dataclass(each.annotation)}
        shared = [field for group in groups.values() for field in dataclasses.fields(group)]

        @functools.wraps(body)
        def guarded(context: Context, /, *args: Any, **flags: Any) -> None:
            _prepare_process()
            try:
                if is_dry(context) and not allows_dry:
                    cause = f"`{body.__name__}` cannot be run with --dry, so nothing was done."
                    raise Failure(cause, dry_hint or "Run it without --dry.")
                body(context, *args, **_gathered(flags, groups))
            except (Failure, OSError, KeyboardInterrupt) as error:
                failure = _as_failure(error)
                _report(failure, as_json=bool(flags.get("json")))
                raise Exit(code=failure.exit_code) from None

        # Invoke reads a command's flags from its signature.
        own = [each for each in parameters if each.name not in groups]
        added = [inspect.Parameter(each.name, inspect.Parameter.KEYWORD_ONLY, default=each.default) for each in shared]
        vars(guarded)["__signature__"] = inspect.Signature([*own, *added])
        return Task(
            guarded,
            help={each.name: each.metadata["help"] for each in shared} | (help or {}),
            iterable=[*iterable, *(each.name for each in shared if each.metadata["repeatable"])],
            auto_shortflags=False,
        )

    return decorate


def is_dry(context: Context) -> bool:
    return bool(context.config.run.dry)


def _gathered(flags: dict[str, Any], groups: dict[str, Any]) -> dict[str, Any]:
    """The flags, with those of each group gathered into an instance of it."""
    rest = dict(flags)
    for name, group in groups.items():
        rest[name] = group(
            **{each.name: rest.pop(each.name) for each in dataclasses.fields(group) if each.name in rest}
        )
    return rest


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
    from llama_suffix.core import console

    console.err.print(f"error: {failure.cause}", style="red")
    if failure.next_step:
        console.note(f"next: {failure.next_step}")
    if as_json:
        console.emit_json({"error": failure.cause, "next": failure.next_step})
