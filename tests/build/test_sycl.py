"""The whole server through real icx and oneMKL. docs/profiles.md says how to run it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from llama_suffix.host import cards
from llama_suffix.llama.environment import bare_environment
from llama_suffix.llama.server_files import libraries_in

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def built(checkout):
    from llama_suffix.build.pipeline import BuildRequest, build

    return build(checkout, BuildRequest(profile="sycl"))


def test_it_is_proven_on_level_zero_or_says_why_not(built):
    smoke = built.manifest.smoke
    assert "oneAPI" in built.manifest.toolchain["cxx"]
    assert smoke["drafters"]["suffix,draft-mtp"]["suffix_accepted"] > 0
    if cards.vendors() is None or cards.INTEL in cards.vendors():
        assert smoke["backend"] == "level_zero"
    else:
        assert "no Intel card" in built.manifest.unproven


@pytest.mark.skipif(sys.platform != "linux", reason="asks glibc's loader")
def test_every_library_comes_from_the_stage_or_the_system(built):
    libraries = libraries_in(built.path)
    assert "libggml-sycl.so" in libraries
    for name in libraries:
        env = bare_environment() | {"LD_TRACE_LOADED_OBJECTS": "1", "LD_PRELOAD": name}
        done = subprocess.run([built.server], env=env, capture_output=True, text=True, check=True)
        assert not done.stderr, name
        resolved = dict(re.findall(r"(\S+) => (not found|.*(?= \())", done.stdout))
        assert name in resolved
        for needed, origin in resolved.items():
            is_ours = Path(origin).parent == built.path
            assert is_ours or (needed in built.manifest.from_system and origin.startswith(("/lib", "/usr/lib"))), origin
