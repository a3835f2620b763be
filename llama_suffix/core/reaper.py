"""Ends a process tree. As a script, it does so once its standard input closes: when its parent is gone."""

import sys
from contextlib import suppress

import psutil


def identify(pid: int) -> list[str]:
    """The id and start time, which together survive the reuse of ids."""
    with suppress(psutil.Error):
        return [str(pid), repr(psutil.Process(pid).create_time())]
    return [str(pid), "gone"]


def kill_tree(pid: int) -> None:
    members: list[psutil.Process] = []
    with suppress(psutil.Error):
        members.append(psutil.Process(pid))
    # Each member is frozen before its children are listed, so none can start another unseen.
    for member in members:
        with suppress(psutil.Error):
            member.suspend()
            members.extend(member.children())
    for member in members:
        with suppress(psutil.Error):
            member.kill()


if __name__ == "__main__":
    sys.stdin.buffer.read()
    if identify(int(sys.argv[1])) == sys.argv[1:]:
        kill_tree(int(sys.argv[1]))
