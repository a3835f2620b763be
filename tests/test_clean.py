import shutil

import pytest

from llama_suffix.clean import clean
from llama_suffix.series.apply import apply

from support.miniature import git, write


def test_clean_keeps_a_tree_that_holds_the_users_refs(mini, cli):
    write(mini.tree, {"mine.txt": "x"})
    assert "uncommitted edits" in cli(mini.root, "clean", "--all", expect=1).stderr
    apply(mini.project, force=True)
    assert "holds refs/kept/" in cli(mini.root, "clean", "--all").stderr
    git(mini.tree, "update-ref", "-d", git(mini.tree, "for-each-ref", "--format=%(refname)", "refs/kept"))
    cli(mini.root, "clean", "--all")
    assert not mini.tree.exists()


def test_clean_leaves_the_users_files_in_shared_folders(mini, cli):
    theirs = {"ai/models/my.gguf": "m", "ai/logs/mine.log": "l", "ai/b/c/d": "", "ai/stages/x/y": ""}
    write(mini.root, theirs | {"fork.local.toml": '[build]\nwork_dir = "ai"\n'})
    env = {"LLAMA_SUFFIX_CACHE": str(mini.root / "ai")}
    cli(mini.root, "apply", env=env)
    removed = cli(mini.root, "clean", "--all", "--cache", env=env).stdout
    assert ("b100-git-" in removed, mini.tree.exists()) == (True, False)
    assert all((mini.root / name).exists() for name in theirs)


def test_an_interrupted_clean_goes_on(mini, cli, monkeypatch):
    def delete_one_file(folder):
        (folder / "notes.txt").unlink()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "rmtree", delete_one_file)
        clean(mini.project, everything=True, cache=False)
    assert "uncommitted" not in cli(mini.root, "status").stdout
    cli(mini.root, "clean", "--all")
    assert [path for path in mini.project.workspace.root.iterdir() if path.is_dir()] == []
