"""Commands for the user to run next, written so that they can be pasted into a shell."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from llama_suffix.core.command_line import for_shell
from llama_suffix.core.errors import PROGRAM

_SETUP = ("candidate", "from_swap", "setup", "model", "flags")


@dataclass(frozen=True)
class Invocation:
    name: str
    flags: Mapping[str, object]  # those that the user gave, by their parameters' names, with no keys in them
    had_keys: bool = False


_running = ContextVar[Invocation | None]("running", default=None)


@contextmanager
def running(invocation: Invocation) -> Iterator[None]:
    token = _running.set(invocation)
    try:
        yield
    finally:
        _running.reset(token)


def current() -> Invocation | None:
    return _running.get()


def given() -> dict[str, object]:
    """The flags of the running command."""
    return dict(now.flags) if (now := _running.get()) else {}


def typed(*words: str, **flags: object) -> str:
    """A flag that is None or False is left out, and one that is a list is repeated."""
    return f"{PROGRAM} {for_shell([*words, *_spelt(flags)])}"


def weekly_line() -> str:
    return typed("rebase", "--onto", "latest", "build", "gate", "bench")


def with_same_setup(name: str, **changes: object) -> str:
    """Another command on the server, model and flags that the running one was given. Keys change no measurement."""
    return typed(name, **{flag: given().get(flag) for flag in _SETUP} | changes)


def again(**changes: object) -> str:
    """The running command with these flags changed, as the object of "Run". With a key in it, it is only described."""
    if (now := _running.get()) and not now.had_keys:
        return f"`{typed(now.name, **given() | changes)}`"
    added = for_shell(_spelt(changes))
    dropped = for_shell(_spelt({name: True for name in given() if changes.get(name, True) in (None, False)}))
    parts = [*[f"with {added}"] * bool(added), *[f"without {dropped}"] * bool(dropped)]
    return f"it again {' and '.join(parts)}".rstrip()


def _spelt(flags: Mapping[str, object]) -> Iterator[str]:
    for name, values in flags.items():
        flag = f"--{name.strip('_').replace('_', '-')}"
        for value in values if isinstance(values, list) else [values]:
            if value is True:
                yield flag
            elif value is not None and value is not False:
                # Invoke would take a value that starts with a dash for the next flag.
                yield from [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]
