"""Which TLS library a build asks for. test_extras.py has the real server speaking HTTPS."""

import shutil
from pathlib import Path

import pytest

from llama_suffix.build import extras

from support.miniature import commit, file_url, git, write


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """As llama.cpp's tree, it names a BoringSSL repository and a version."""
    monkeypatch.setenv("LLAMA_SUFFIX_CACHE", str(tmp_path / "cache"))
    git(tmp_path, "init", "--quiet", "boringssl")
    commit(tmp_path / "boringssl", "named", {"LICENSE": "the named version"})
    git(tmp_path / "boringssl", "tag", "0.1")
    commit(tmp_path / "boringssl", "later", {"LICENSE": "a later one"})
    url = file_url(tmp_path / "boringssl")
    script = f'set(BORINGSSL_GIT "{url}" CACHE STRING "")\nset(BORINGSSL_VERSION "0.1" CACHE STRING "")\n'
    write(tmp_path, {"tree/vendor/cpp-httplib/CMakeLists.txt": script})
    return tmp_path / "tree"


@pytest.mark.windows
def test_windows_fetches_the_named_boringssl_once(tree, tmp_path):
    options = extras.choose_https(tree, {}, wanted=True, windows=True).options
    assert options["LLAMA_BUILD_BORINGSSL"] is True
    assert Path(options["FETCHCONTENT_SOURCE_DIR_BORINGSSL"], "LICENSE").read_text() == "the named version"
    shutil.move(tmp_path / "boringssl", tmp_path / "gone")
    assert extras.choose_https(tree, {}, wanted=True, windows=True).options == options


def test_without_boringssl_it_tries_openssl_and_keeps_the_reason(tree, tmp_path):
    choice = extras.choose_https(tree, {"BORINGSSL_GIT": str(tmp_path / "absent")}, wanted=True, windows=True)
    assert choice.options == {"LLAMA_OPENSSL": True}
    assert "BoringSSL could not be fetched" in choice.why_not


@pytest.mark.parametrize(
    ("requested", "wanted"), [({}, False), ({"LLAMA_OPENSSL": "OFF"}, True), ({"LLAMA_BUILD_LIBRESSL": True}, True)]
)
def test_the_users_own_choice_holds(tree, requested, wanted):
    assert "LLAMA_BUILD_BORINGSSL" not in extras.choose_https(tree, requested, wanted=wanted, windows=True).options
