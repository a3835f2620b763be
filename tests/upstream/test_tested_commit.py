"""A tested commit with no tag, from a source package that holds its git objects."""

import hashlib
import io
import re
import tarfile
import zlib
from dataclasses import dataclass, field

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.files import remove, write_atomic
from llama_suffix.core.project import cache_dir
from llama_suffix.series.apply import apply
from llama_suffix.stack import bisection, rebase, releases
from llama_suffix.status import read_status
from llama_suffix.upstream import tested
from llama_suffix.upstream.source import pin_at
from llama_suffix.upstream.source_cache import obtain
from llama_suffix.upstream.targets import last_release_number, resolve_target

from support.miniature import FILES, commit, git, loopback, replace_in, snapshot, source_archive, write

GIT_DIR = "sdist/.git/modules/vendor/llama.cpp"
NO_ANCHOR = {"common/engine.cpp": FILES["common/engine.cpp"].replace("drafters", "guessers")}


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@dataclass
class Index:
    """A package index, for a project that cannot reach git."""

    mini: object
    monkeypatch: object
    files: dict = field(default_factory=lambda: {"llama_cpp_bin-100.0.0.tar.gz": source_archive(FILES)})

    def respond(self, path):
        name = path.strip("/").replace("-", "_") if path.endswith("/") else None
        links = [
            f'<a href="/{n}#sha256={sha256(c)}">{n}</a>' for n, c in self.files.items() if n.startswith(f"{name}-")
        ]
        body = self.files.get(path[1:]) or "".join(links).encode()
        return 200 if body else 404, body, len(body)

    def publish(self, changes, tamper=lambda members: None):
        """Commit the changes upstream, and make that the tested commit. Like the real one, it has a pack and more."""
        up = self.mini.upstream
        git(up, "repack", "-adq")
        made = commit(up, "untagged", changes)
        inside = (path for path in (up / ".git").rglob("*") if path.is_file())
        members = {f"{GIT_DIR}/{path.relative_to(up / '.git').as_posix()}": path.read_bytes() for path in inside}
        tamper(members)
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            for name, content in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        self.files["binding-1.0.tar.gz"] = packed.getvalue()
        known = tested.KnownCommit(after="b101", package="binding==1.0", archive_sha256=sha256(packed.getvalue()))
        self.monkeypatch.setattr(tested, "record", lambda: tested.Record(newest=made, commits={made: known}))
        return made


@pytest.fixture
def index(mini, monkeypatch):
    state = Index(mini, monkeypatch)
    with loopback(state.respond) as url:
        proof = f'archive_sha256 = "{sha256(state.files["llama_cpp_bin-100.0.0.tar.gz"])}"'
        replace_in(mini.root / "fork.toml", 'mirror = "../upstream"', f'{proof}\nmirror = "{url}/no-git"')
        write(mini.root, {"fork.local.toml": f'[upstream]\narchive_index = "{url}"\n'})
        write(mini.root, {"ci/known-tags.toml": f'[tags.b100]\ncommit = "{mini.project.pin.commit}"\n{proof}\n'})
        yield state


@pytest.mark.thorough
def test_the_pin_moves_there_and_back_with_only_an_index(mini, index, capsys):
    before, made = snapshot(mini.root), index.publish({"new.txt": "new"})
    assert rebase.start(mini.project, made[:9], None).new_tag == made[:9]
    for kind in (None, "archive"):
        remove(cache_dir())
        remove(mini.project.workspace.root)
        capsys.readouterr()
        source = apply(mini.project, kind).source
        assert (source.base, source.package) == (made, "binding==1.0")
        assert "Nobody has proven" not in capsys.readouterr().err
    assert last_release_number(mini.project) == 101
    for onto in ("tested", "latest"):
        assert rebase.start(mini.project, onto, None) is None
    rebase.start(mini.project, "b100", None)
    assert snapshot(mini.root) == before


def test_git_comes_first_and_names_the_commit(mini, index):
    behind = mini.clone("behind")
    made = index.publish({"new.txt": "new"})
    for mirror, expected in ((mini.upstream, (f"b100-1-g{made[:9]}", "git")), (behind, (made[:9], "archive"))):
        pin, kind = resolve_target(mini.project.with_mirror(str(mirror)), "tested", None)
        assert (pin.name, kind) == expected
    with pytest.raises(Failure, match="Cannot fetch"):
        resolve_target(mini.project, "tested", "git")


@pytest.mark.parametrize("has_git", [False, True])
@pytest.mark.thorough
def test_bisect_ends_at_the_tested_commit(mini, index, has_git):
    mini.release("b101", "later", {"later.txt": ""})
    index.files["llama_cpp_bin-101.0.0.tar.gz"] = source_archive(FILES | {"later.txt": ""})
    made = index.publish(NO_ANCHOR)
    found = bisection.bisect(mini.project.with_mirror(str(mini.upstream) if has_git else None), "tested", None)
    assert (found.last_good, found.first_bad) == ("b101", f"b101-1-g{made[:9]}" if has_git else made[:9])


@pytest.mark.thorough
def test_status_mentions_it_while_the_pin_is_older(mini, index, monkeypatch):
    index.publish({"new.txt": "new"})
    write_atomic(mini.root / releases.RECORD, releases.record_of(releases.files_under(mini.root)))
    assert re.search("upgrade` and then `.* rebase --onto tested`", read_status(mini.project)["tested"])
    monkeypatch.setattr(releases, "installed", lambda: releases.files_under(mini.root))
    assert "upgrade" not in read_status(mini.project)["tested"]
    assert rebase.dry_run(mini.project, "tested", None).new_tag in read_status(mini.project)["tested"]
    rebase.start(mini.project, "tested", None)
    assert read_status(mini.project)["tested"] is None


@pytest.mark.windows
def test_nothing_but_objects_is_taken(mini, index, tmp_path):
    def tamper(members):
        members.update({name: b"no index" for name in members if name.endswith(".idx")})
        members[f"{GIT_DIR}/config"] = b"[broken"
        members[f"{GIT_DIR}/hooks/reference-transaction"] = b"#!/bin/sh\nexit 1\n"
        members[f"{GIT_DIR}/objects/info/alternates"] = str(mini.upstream / ".git/objects").encode()
        members[f"{GIT_DIR}/objects/{'../' * 20}{tmp_path.relative_to(tmp_path.anchor).as_posix()}/escaped"] = b"out"

    made = index.publish({"new.txt": "new"}, tamper)
    repository = obtain(pin_at(mini.project, None, made, None), "archive").repository
    git(repository, "fsck", "--full")
    assert git(repository, "rev-list", "HEAD") == made
    assert not any(path.exists() for path in (tmp_path / "escaped", repository / "objects/info/alternates"))
    assert not (repository / "hooks").exists()


@pytest.mark.parametrize("content", [None, b"blob 4\0evil"])
def test_a_missing_or_forged_file_is_refused(mini, index, content):
    blob = hashlib.sha1(b"blob 3\0new").hexdigest()

    def tamper(members):
        del members[name := f"{GIT_DIR}/objects/{blob[:2]}/{blob[2:]}"]
        members.update({name: zlib.compress(content)} if content else {})

    made = index.publish({"new.txt": "new"}, tamper)
    with pytest.raises(Failure, match="does not hold the whole commit"):
        obtain(pin_at(mini.project, None, made, None), "archive")
    assert not list((cache_dir() / "sources").glob("*-archive-*"))


@pytest.mark.real
def test_the_published_package_holds_the_tested_commit(checkout):
    pin, kind = resolve_target(checkout, "tested", "archive")
    assert obtain(pin, kind).base == tested.record().newest
