"""Programs that some tests need, and that a contributor may lack."""

import os
import shutil
import sys

import pytest


def tool(*names):
    """The first of these that is installed. Linux CI installs them all, and must not pass by skipping."""
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    is_promised = os.environ.get("CI") and sys.platform == "linux"
    return (pytest.fail if is_promised else pytest.skip)(f"needs {names[0]}")
