"""A lab that is set up for the weekly question, with releases from a stand-in for GitHub."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import pytest

from llama_suffix.upstream import releases

from support import github_stand_in

SHIPPED = Path(__file__).parents[2] / "ci"
SMALL_SEARCH = "[stock]\nn_max = [5]\np_min = [0]\nrounds = 1\nngram = ['--spec-type ngram-cache']\n"


@pytest.fixture(name="github")
def github_fixture(monkeypatch):
    with github_stand_in.serving() as server:
        monkeypatch.setenv(releases.API_VARIABLE, server.url)
        yield server


@pytest.fixture(name="owner")
def owner_fixture(lab, github):
    shutil.copy(SHIPPED.parent / "fork.toml", lab.root)
    (lab.root / "templates").symlink_to(SHIPPED.parent / "templates")
    return set_up_for_the_line(lab)


def set_up_for_the_line(lab):
    """Production has MTP with a tuned limit, and the settings name its entry and a chat log."""
    shutil.copytree(SHIPPED, lab.root / "ci")
    definition = (SHIPPED / "bench.toml").read_text().replace("launches = 4", "launches = 2")
    (lab.root / "ci" / "bench.toml").write_text(definition + SMALL_SEARCH)
    (lab.root / "buildenv").symlink_to(SHIPPED.parent / "buildenv")
    write_log(lab, "one", "two")
    del lab.settings["measure"]["model"]
    lab.configure(measure={"from_swap": "prod", "conversations": "chats.jsonl", "yes": True}, gate={"download": True})
    lab.swap(flags="-c 4096 --spec-type draft-mtp --spec-draft-n-max 3", watches_config=True)
    return lab


def write_log(lab, *questions):
    chats = [[{"role": "user", "content": each}, {"role": "assistant", "content": "yes"}] for each in questions]
    (lab.root / "chats.jsonl").write_text("\n".join(json.dumps({"messages": each}) for each in chats))


def release(lab, github, tag, **script):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.add(lab.server(tag, **script), f"llama-{tag}/llama-server")
    github.publish(tag, releases.asset_name(tag, "cpu"), packed.getvalue())
