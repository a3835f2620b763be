"""A disk that fills up at any point of a command is named as the cause, and no patch is blamed."""

import os
import shutil
import subprocess

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.git import Repo

from support.miniature import commit

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files, or a tmpfs")

# Runs a command with more and more room, in pages, until it succeeds.
WITH_MORE_ROOM = """
mount -t tmpfs -o size=4m none disk || exit 77
for pages in 2 6 7 14 20 36 58 500; do
    rm -rf disk/*; cp -R upstream disk/; cp -R "$0" disk/project; rm -rf disk/project/.work
    head -c $((($(stat -f -c %a disk) - pages) * 4096)) /dev/zero > disk/filler
    mkdir disk/tmp; (cd disk/project && TMPDIR=$PWD/../tmp "$@") && exit 0
done
exit 1
"""


@pytest.mark.thorough
def test_apply_on_a_disk_with_ever_more_room(mini, cli, cli_argv):
    cli(mini.root, "apply", "--force")  # fills the cache
    (mini.root.parent / "disk").mkdir()
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this system gives a user no mounts of their own")
    argv = ["unshare", "-rm", "sh", "-c", WITH_MORE_ROOM, mini.root, *cli_argv, "apply"]
    done = subprocess.run(argv, cwd=mini.root.parent, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("this system gives a user no tmpfs")
    errors = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
    assert done.returncode == 0, done.stderr
    assert errors and all("The disk is full" in line for line in errors), done.stderr


def test_a_git_that_cannot_write_has_not_answered_no(tmp_path):
    import resource

    repo = Repo.create(tmp_path)
    commit(tmp_path, "large", {"large": "x" * 100_000})
    (tmp_path / "large").unlink()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(Failure, match="could not finish writing"):
            repo.attempt("checkout", "--", "large")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
