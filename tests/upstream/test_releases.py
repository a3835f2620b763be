import errno
import io
import os
import shutil
import zipfile
from pathlib import Path

import pytest

from llama_suffix.core import files
from llama_suffix.core.errors import Failure
from llama_suffix.llama.server_files import server_folder
from llama_suffix.upstream import releases

from support.github_stand_in import serving

TAG, ZIP = "b10488", "llama-b10488-bin-win-sycl-x64.zip"


@pytest.fixture
def github(monkeypatch, tmp_path):
    monkeypatch.setenv("LLAMA_SUFFIX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving() as server:
        monkeypatch.setenv(releases.API_VARIABLE, server.url)
        yield server


def zipped(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, name)
    return buffer.getvalue()


def test_asset_names_follow_upstream():
    assert releases.asset_name(TAG, "graft", "win32", "AMD64") == ZIP
    assert releases.asset_name(TAG, "cpu", "linux", "x86_64") == "llama-b10488-bin-ubuntu-x64.tar.gz"
    assert releases.asset_name(TAG, "cuda", "linux", "x86_64") is None
    assert releases.asset_name(TAG, "cpu", "linux", "aarch64") is None


@pytest.mark.windows
def test_a_release_is_downloaded_once(github):
    github.publish(TAG, ZIP, zipped("llama-server.exe", "ggml-sycl.dll"))
    folder = releases.downloaded(TAG, ZIP)
    assert (folder / "ggml-sycl.dll").read_text() == "ggml-sycl.dll"
    github.routes.clear()
    assert releases.downloaded(TAG, ZIP) == folder


def test_a_linux_archive_keeps_its_top_folder_and_modes(github, tmp_path):
    (tmp_path / "llama-b10488").mkdir()
    (tmp_path / "llama-b10488" / "llama-server").touch(0o755)
    archive = tmp_path / shutil.make_archive(tmp_path / "release", "gztar", tmp_path, "llama-b10488")
    github.publish(TAG, "x.tar.gz", archive.read_bytes())
    folder = server_folder(releases.downloaded(TAG, "x.tar.gz"))
    assert folder.name == "llama-b10488"
    assert os.access(folder / "llama-server", os.X_OK)


@pytest.mark.parametrize(("digest", "cause"), [("sha256:" + "0" * 64, "release says 0000"), (None, "no sha256")])
def test_an_unproven_download_is_not_kept(github, tmp_path, digest, cause):
    github.publish(TAG, ZIP, zipped("llama-server.exe"), digest=digest)
    with pytest.raises(Failure, match=cause):
        releases.downloaded(TAG, ZIP)
    assert not list(tmp_path.rglob("llama-*"))


def test_a_broken_download_is_repeated_by_the_next_run(github):
    content = zipped("llama-server.exe")
    github.publish(TAG, ZIP, content)
    github.routes["/storage"] = (200, {"Content-Length": len(content)}, content[:10])
    with pytest.raises(Failure, match=ZIP):
        releases.downloaded(TAG, ZIP)
    github.publish(TAG, ZIP, content)
    assert (releases.downloaded(TAG, ZIP) / "llama-server.exe").exists()


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((403, {"x-ratelimit-remaining": 0, "x-ratelimit-reset": 1800000000}, b"{}"), r"rate limit is used up until"),
        ((429, {}, b"{}"), "rate limit"),
        ((404, {}, b"{}"), "no release b10488"),
        ((502, {}, b""), "HTTP 502"),
        ((200, {}, b"<html>Sign in to this network</html>"), "not a GitHub release"),
        ((200, {}, b'{"assets": []}'), f"has no {ZIP}"),
    ],
)
def test_each_refusal_names_its_cause(github, answer, cause):
    github.routes[f"/releases/tags/{TAG}"] = answer
    with pytest.raises(Failure, match=cause):
        releases.downloaded(TAG, ZIP)
    assert len(github.requests) == 1


def test_the_token_goes_to_githubs_api_alone(github, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "secret")
    github.publish(TAG, ZIP, zipped("llama-server.exe"))
    github.publish("b1", ZIP, zipped("llama-server.exe"))
    releases.downloaded(TAG, ZIP)
    assert {token for _, token in github.requests} == {None}
    monkeypatch.setattr(releases, "DEFAULT_API", github.url)
    releases.downloaded("b1", ZIP)
    assert [path for path, token in github.requests if token] == ["/releases/tags/b1"]


def test_a_file_that_is_no_archive(github, tmp_path):
    (tmp_path / ZIP).write_bytes(zipped("llama-server.exe")[:40])
    with pytest.raises(Failure, match="not a whole zip"):
        releases.unpacked(tmp_path / ZIP)


def test_two_servers_are_not_guessed_between(github, tmp_path):
    (tmp_path / ZIP).write_bytes(zipped("a/llama-server.exe", "b/llama-server.exe"))
    with pytest.raises(Failure, match="several servers"):
        server_folder(releases.unpacked(tmp_path / ZIP))


def test_a_download_outlives_a_folder_that_is_held(github, monkeypatch):
    def held(path, new, real=Path.replace):
        if path.is_dir():
            raise PermissionError(errno.EACCES, "held by a virus scanner")
        return real(path, new)

    github.publish(TAG, ZIP, zipped("llama-server.exe"))
    with monkeypatch.context() as patch, pytest.raises(PermissionError, match="virus scanner"):
        patch.setattr(files, "_PATIENCE_SECONDS", 0)
        patch.setattr(Path, "replace", held)
        releases.downloaded(TAG, ZIP)
    github.routes.clear()
    assert (releases.downloaded(TAG, ZIP) / "llama-server.exe").exists()
