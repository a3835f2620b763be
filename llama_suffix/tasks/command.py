"""Makes a function a command: the one place where errors become messages and exit codes."""

import dataclasses
import errno
import functools
import inspect
import io
import signal
import sys
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from invoke.context import Context
from invoke.exceptions import Exit
from invoke.tasks import Task

from llama_suffix.core import console
from llama_suffix.core.errors import INTERRUPTED, Failure, disk_full, says_disk_full
from llama_suffix.tasks.arguments import flag

Body = Callable[..., None]


def command(
    *, json: bool = False, only_reads: bool = False, dry_hint: str = "Run it without --dry."
) -> Callable[[Body], "Task[Body]"]:
    """Like Invoke's `task`. Each parameter is a `flag`, or a dataclass of flags that several commands share.

    Invoke accepts --dry after any command. It is refused unless the command only reads, or has the parameter `dry`.
    """

    def decorate(body: Body) -> "Task[Body]":
        parameters = [each for each in inspect.signature(body).parameters.values() if each.name != "dry"]
        takes_dry = "dry" in inspect.signature(body).parameters
        groups: dict[str, Any] = {
            each.name: each.annotation for each in parameters if dataclasses.is_dataclass(each.annotation)
        }
        declared = {each.name: each.default for each in parameters if each.name not in groups}
        declared |= {field.name: field for group in groups.values() for field in dataclasses.fields(group)}
        declared |= {"json": flag("Print the result as JSON.", False)} if json else {}

        @functools.wraps(body)
        def guarded(context: Context, /, **given: Any) -> None:
            _prepare_process()
            flags = {name: each.default for name, each in declared.items()} | given
            for name, group in groups.items():
                flags[name] = group(**{field.name: flags.pop(field.name) for field in dataclasses.fields(group)})
            console.out.quiet, dry = flags.pop("json", False), bool(context.config.run.dry)
            try:
                if dry and not (only_reads or takes_dry):
                    raise Failure(f"`{body.__name__}` cannot be run with --dry, so nothing was done.", dry_hint)
                body(**flags, **{"dry": dry} if takes_dry else {})
            except (Failure, OSError, KeyboardInterrupt) as error:
                failure = _as_failure(error)
                _report(failure)
                raise Exit(code=failure.exit_code) from None

        # Invoke reads a command's flags from its signature.
        named = [Parameter(name, Parameter.KEYWORD_ONLY, default=each.default) for name, each in declared.items()]
        vars(guarded)["__signature__"] = inspect.Signature([Parameter("_", Parameter.POSITIONAL_ONLY), *named])
        helps = {name: each.metadata["help"] for name, each in declared.items()}
        repeatable, optional = (
            [name for name, each in declared.items() if each.metadata[kind]] for kind in ("repeatable", "optional")
        )
        return Task(guarded, help=helps, iterable=repeatable, optional=optional, auto_shortflags=False)

    return decorate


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
    if error.errno in (errno.ENOSPC, errno.EDQUOT) or says_disk_full(str(error)):  # copytree keeps only the text
        return disk_full(error.filename2 or error.filename or error.strerror or "while copying a folder")
    return Failure(str(error), "Correct that, and run the command again.")


def _report(failure: Failure) -> None:
    console.err.print(f"error: {failure.cause}", style="red")
    if failure.next_step:
        console.note(f"next: {failure.next_step}")
    console.result("", {"error": failure.cause, "next": failure.next_step})
