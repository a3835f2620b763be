import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.stack import releases

from support.miniature import snapshot, write


def test_init_writes_a_copy_and_never_overwrites(tmp_path, cli, checkout):
    assert "init" in cli(tmp_path, "export", expect=1).stderr
    cli(tmp_path, "init")
    assert snapshot(tmp_path / "patches") == snapshot(checkout.root / "patches")
    assert "already has" in cli(tmp_path, "init", expect=1).stderr


def test_an_interrupted_init_goes_on(tmp_path, monkeypatch):
    def stop_at_the_profiles(path, content, real=releases.write_atomic):
        if path.name == "sycl.toml":
            raise KeyboardInterrupt
        real(path, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(releases, "write_atomic", stop_at_the_profiles)
        releases.init(tmp_path / "interrupted")
    for name in ("interrupted", "whole"):
        releases.init(tmp_path / name)
    assert snapshot(tmp_path / "interrupted") == snapshot(tmp_path / "whole")


def test_the_users_own_files_stop_it(tmp_path):
    write(tmp_path, {"patches/series": "mine"})
    with pytest.raises(Failure, match="already has patches"):
        releases.init(tmp_path)
    assert snapshot(tmp_path) == {"patches/series": b"mine"}
