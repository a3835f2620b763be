"""The disk fills at each write of a promotion and of a rollback, and stays full."""

import errno
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.deploy.promote import promote, rollback
from llama_suffix.measure.definitions import MeasureRequest
from llama_suffix.swap.reservation import restore_after_kill

from support.lab import lab_fixture  # noqa: F401

pytestmark = pytest.mark.thorough


def fill_disk(patch, is_full):
    """The tool starts each file that it writes as an empty draft."""
    touch = Path.touch

    def checked(path, *arguments, **options):
        if path.suffix == ".partial" and is_full():
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        touch(path, *arguments, **options)

    patch.setattr(Path, "touch", checked)


def serving(swap):
    assert swap.states == {"prod": "ready"}
    return swap.ask("prod", "/v1/chat/completions", {"messages": []})["choices"][0]["message"]["content"]


def test_production_is_loaded_wherever_the_disk_fills(lab):
    swap = lab.swap(watches_config=True, reload_seconds=4)
    original = swap.config.read_bytes()
    request = MeasureRequest(from_swap="prod", candidate=lab.server("ours"), yes=True)
    promote(lab.project, request, skip_gate=True, dry=True)  # so that no write is spent on filling a cache
    promoting, rolling_back = partial(promote, lab.project, request, skip_gate=True), partial(rollback, lab.project)
    for goal, command in (("ours", promoting), ("production", rolling_back)):
        swap.history.clear()
        for room in count():
            with pytest.MonkeyPatch.context() as patch, suppress(OSError):
                fill_disk(patch, lambda writes=count(), room=room: next(writes) >= room)  # noqa: B008
                command()
            assert (serving(swap) == "production") == (swap.config.read_bytes() == original)
            assert not restore_after_kill(lab.project)
            if serving(swap) == goal:
                break
        assert swap.history.count("unload prod") > 3


def test_a_config_that_cannot_be_put_back_is_said_so_and_stays_owed(lab, monkeypatch):
    swap = lab.swap(watches_config=True)
    original = swap.config.read_bytes()
    request = MeasureRequest(from_swap="prod", candidate=lab.server("ours"), yes=True)

    def edited_and_full(*_):
        swap.config.write_bytes(swap.config.read_bytes() + b"# mine\n")
        fill_disk(patch, lambda: True)
        raise Failure("The reply is wrong.")

    monkeypatch.setattr("llama_suffix.deploy.promote.check_reply", edited_and_full)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Failure, match="The reply is wrong") as raised:
        promote(lab.project, request, skip_gate=True)
    assert raised.value.__notes__[-1].endswith("the entry as it was is not loaded.")
    assert restore_after_kill(lab.project)
    assert (swap.config.read_bytes(), serving(swap)) == (original + b"# mine\n", "production")


def test_the_last_line_says_when_production_does_not_come_back(lab, cli, follow):
    swap = lab.swap(watches_config=True)
    options = ["--from-swap", "prod", "--candidate", lab.server("ours", chat=""), "--skip-gate", "--yes"]
    lab.server("production", dies_with="out of memory")
    said = cli(lab.root, "promote", *options, expect=1).stderr
    assert ("was not promoted" in said, "prod is not loaded" in said.splitlines()[-1], swap.states) == (True, True, {})
    lab.server("production")
    follow(lab.root, said, "restore")
    assert serving(swap) == "production"
