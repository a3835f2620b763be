"""A project folder as commit 94fdc08 left it.

It ran `init`, got its own profile, report template and settings, and then ran build, gate, bench, tune and corpus. The
last gate was killed. Of the stage only the manifest is kept. Never make the archive again with a later release.
"""

import shutil
from pathlib import Path

from llama_suffix.core.files import write_atomic
from llama_suffix.stack import releases


def first_release(folder):
    shutil.unpack_archive(Path(__file__).with_suffix(".zip"), folder / "first release")
    return folder / "first release"


def second_release(folder):
    """What `init` wrote at commit 99be26f, made from the record that it wrote beside those files."""
    root = folder / "second release"
    write_atomic(root / releases.RECORD, Path(__file__).with_name("second_release.xz").read_bytes())
    for name, content in releases.release_of(root, {}).items():
        write_atomic(root / name, content)
    return root


def second_release_runs(folder):
    """Runs that commit 99be26f made on scripted servers at b10488, without their reports. Each gate passed.

    1 was marked by a rebase, 2 is plain, 3 had itself as its baseline, and 4 measured a server that is no stage.
    5 is a benchmark with no gate whose arms ran on different devices, and 6 is a tuning.
    """
    shutil.unpack_archive(Path(__file__).with_name("second_release_runs.zip"), folder)


def second_release_promotion(folder):
    """swap.yaml and the record in .work after commit 99be26f gated and promoted a scripted server."""
    shutil.unpack_archive(Path(__file__).with_name("second_release_promotion.zip"), folder)
