"""Fetching and verifying upstream: real git, and a package index on loopback."""

import hashlib
import shutil
from dataclasses import dataclass, field

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.project import cache_dir
from llama_suffix.upstream.source_cache import obtain

from support.miniature import FILES, git, loopback, source_archive

ARCHIVE = source_archive(FILES)
SHA256 = hashlib.sha256(ARCHIVE).hexdigest()


@dataclass
class Index:
    url: str = ""
    served: bytes = ARCHIVE
    status: int = 200
    requests: list = field(default_factory=list)

    def respond(self, path):
        self.requests.append(path)
        if path.endswith(".tar.gz"):
            return self.status, self.served, len(ARCHIVE)
        page = b'<a href="/llama_cpp_bin-100.0.0.tar.gz">llama_cpp_bin-100.0.0.tar.gz</a>'
        return self.status, page, len(page)


@pytest.fixture
def index():
    state = Index()
    with loopback(state.respond) as state.url:
        yield state


@pytest.fixture
def pin(mini, index):
    return mini.project.pin.model_copy(update={"archive_index": index.url, "archive_sha256": SHA256})


def cached():
    return sorted(path.name for path in (cache_dir() / "sources").iterdir() if path.is_dir())


def test_git_is_fetched_shallowly_and_then_needs_no_network(mini, pin, index):
    source = obtain(pin)
    assert (source.kind, source.base) == ("git", pin.commit)
    assert git(source.repository, "rev-list", "--count", "HEAD") == "1"
    shutil.move(mini.upstream, mini.upstream.with_name("gone"))
    assert obtain(pin) == source
    assert index.requests == []


def test_a_clone_without_the_tag_serves_the_commit(mini, pin):
    mini.release("b101", "later", {"later.txt": ""})
    git(mini.upstream, "tag", "--delete", "b100")
    assert obtain(pin, "git").base == pin.commit


def test_a_tag_at_another_commit_is_refused_with_no_fallback(pin, index):
    with pytest.raises(Failure, match="Wrong commit: b100 is"):
        obtain(pin.model_copy(update={"commit": "1" * 40}))
    assert (cached(), index.requests) == ([], [])


def test_unreachable_git_falls_back_to_the_archive_with_a_notice(mini, pin, index, capsys):
    with loopback(lambda path: (503, b"", 0)) as url:
        offline = pin.model_copy(update={"mirror": url.replace("://", "://me:secret@")})
        with pytest.raises(Failure, match="Cannot fetch"):
            obtain(offline, "git")
        source = obtain(offline)
    notice = capsys.readouterr().err
    assert "Falling back to the source archive" in notice
    assert "secret" not in notice
    assert git(source.repository, "rev-parse", "HEAD^{tree}") == git(mini.upstream, "rev-parse", "HEAD^{tree}")
    index.requests.clear()
    assert obtain(offline) == source
    assert index.requests == []


def test_a_wrong_hash_is_refused_and_nothing_is_cached(pin):
    with pytest.raises(Failure, match=f"Wrong hash: .* has sha256 {SHA256}"):
        obtain(pin.model_copy(update={"archive_sha256": "0" * 64}), "archive")
    assert cached() == []


@pytest.mark.windows
def test_a_broken_or_killed_download_is_made_again(pin, index):
    index.served = ARCHIVE[:100]
    with pytest.raises(Failure, match="connection to the package index failed"):
        obtain(pin, "archive")
    killed = cache_dir() / f"sources/b100-archive-{SHA256}.partial"
    killed.mkdir()
    (killed / "config.lock").touch()
    index.served = ARCHIVE
    assert obtain(pin, "archive").proof == SHA256
    assert cached() == [f"b100-archive-{SHA256}"]


@pytest.mark.parametrize("kind", ["git", "archive"])
def test_a_rate_limit_is_named(pin, index, kind):
    index.status = 429
    with pytest.raises(Failure, match="limiting requests"):
        obtain(pin.model_copy(update={"mirror": index.url}), kind)
