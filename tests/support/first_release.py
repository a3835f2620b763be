"""A project folder as commit 94fdc08 left it.

It ran `init`, got its own profile, report template and settings, and then ran build, gate, bench, tune and corpus. The
last gate was killed. Of the stage only the manifest is kept. Never make the archive again with a later release.
"""

import shutil
from pathlib import Path


def first_release(folder):
    shutil.unpack_archive(Path(__file__).with_suffix(".zip"), folder / "first release")
    return folder / "first release"
