"""Makes a function a command: the one place where errors become messages and exit codes."""

import dataclasses
import errno
import functools
import inspect
import io
import re
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from inspect import Parameter
from typing import Any

from invoke.context import Context
from invoke.exceptions import Exit
from invoke.parser import Parser
from invoke.program import Program
from invoke.tasks import Task

from llama_suffix.core import console, hints
from llama_suffix.core.errors import INTERRUPTED, Failure, disk_full, says_disk_full
from llama_suffix.llama.flags import SECRET, Flags
from llama_suffix.tasks import collection
from llama_suffix.tasks.arguments import flag

Body = Callable[..., None]


def command(*, json: bool = False, only_reads: bool = False, dry_hint: str = "") -> Callable[[Body], "Task[Body]"]:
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
        defaults = {name: each.default for name, each in declared.items()}

        @functools.wraps(body)
        def guarded(context: Context, /, **given: Any) -> None:
            _prepare_process()
            flags = defaults | given
            dry = bool(context.config.run.dry)
            invocation = _invocation(body.__name__, flags | {"dry": dry}, defaults | {"dry": False})
            for name, group in groups.items():
                flags[name] = group(**{field.name: flags.pop(field.name) for field in dataclasses.fields(group)})
            console.out.quiet = flags.pop("json", False)
            with hints.running(invocation):
                try:
                    if dry and not (only_reads or takes_dry):
                        raise refusal_of_dry(body.__name__, dry_hint)
                    body(**flags, **{"dry": dry} if takes_dry else {})
                except (Failure, OSError, KeyboardInterrupt) as error:
                    failure = _as_failure(error, body.__name__)
                    _report(failure, getattr(error, "__notes__", []))
                    raise Exit(code=failure.exit_code) from None

        # Invoke reads a command's flags from its signature.
        named = [Parameter(name, Parameter.KEYWORD_ONLY, default=default) for name, default in defaults.items()]
        vars(guarded)["__signature__"] = inspect.Signature([Parameter("_", Parameter.POSITIONAL_ONLY), *named])
        helps = {name: each.metadata["help"] for name, each in declared.items()}
        repeatable, optional = (
            [name for name, each in declared.items() if each.metadata[kind]] for kind in ("repeatable", "optional")
        )
        return Task(guarded, help=helps, iterable=repeatable, optional=optional, auto_shortflags=False)

    return decorate


def refusal_of_dry(name: str, advice: str = "") -> Failure:
    cause = f"`{name}` cannot be run with --dry, so nothing was done."
    return Failure(cause, advice or f"To do it for real, run {hints.again(dry=False)}.")


def line() -> list[tuple[str, dict[str, Any]]]:
    """The commands of the whole command line, each with all its flags, up to the first that is not ours."""
    parser = Parser(collection().to_contexts(), Program().initial_context, ignore_unknown=True)
    return [(each.name, each.as_kwargs) for each in parser.parse_argv(sys.argv[1:]) if each.name]


def line_with_consent() -> str:
    """As `hints.again`, for a whole line that has `bench` in it, since not all its commands take --yes."""
    words = sys.argv[1:]
    if _without_keys(words) != words:
        return "it again, and give `bench` the flag --yes"
    place = words.index("bench") + 1
    return f"`{hints.typed(*words[:place], '--yes', *words[place:])}`"


def is_followed(name: str) -> bool:
    """Whether the line goes on to another command after this one, as `invoke gate bench` does."""
    names = [each for each, _ in line()]
    return name in names and names[-1] != name


def _invocation(name: str, flags: Mapping[str, Any], defaults: Mapping[str, Any]) -> hints.Invocation:
    given = {
        f"no_{flag}" if value is False else flag: value is False or value
        for flag, value in flags.items()
        if value not in (defaults[flag], [])
    }
    public = {flag: _without_keys(value) for flag, value in given.items()}
    return hints.Invocation(name, public, had_keys=public != given)


def _without_keys(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_keys, value))
    if not isinstance(value, str):
        return value
    if SECRET.intersection(map(Flags().long_name, re.findall(r"-[\w-]+", value))):
        arm = named[0] if (named := re.match(r"\w[\w+.-]*=", value)) else ""
        with suppress(Failure):
            return arm + console.without_credentials(str(Flags.parse(value.removeprefix(arm)))) or None
        return None
    return console.without_credentials(value)


def _prepare_process() -> None:
    # Being told to stop unwinds like Ctrl-C, so that children end and state is restored.
    for name in ("SIGTERM", "SIGHUP", "SIGBREAK"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a cp1252 console cannot show every path


def _as_failure(error: BaseException, name: str) -> Failure:
    if isinstance(error, Failure):
        return error
    if not isinstance(error, OSError):
        rest = ", and then the rest of the line" * is_followed(name)
        return Failure("Interrupted.", f"To go on, run {hints.again()}{rest}.", exit_code=INTERRUPTED)
    if error.errno in (errno.ENOSPC, errno.EDQUOT) or says_disk_full(str(error)):  # copytree keeps only the text
        return disk_full(error.filename2 or error.filename or error.strerror or "while copying a folder")
    return Failure(str(error), "Correct that, and run the command again.")


def _report(failure: Failure, notes: list[str]) -> None:
    """`notes` say what then could not be put back."""
    console.err.print(f"error: {failure.cause}", style="red")
    if failure.next_step:
        console.note(f"next: {failure.next_step}")
    for note in notes:
        console.err.print(f"error: {note}", style="red")
    console.result("", {"error": "\n".join([failure.cause, *notes]), "next": failure.next_step})
