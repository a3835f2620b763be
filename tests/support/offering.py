"""`invoke pr` without its printing."""

from types import SimpleNamespace

from llama_suffix.pr.branches import make_branches
from llama_suffix.pr.offer import offering

AUTHOR = "A User <user@example.invalid>"


def run(mini, clone, *, onto=None, author=AUTHOR, branch=None, squash=False):
    with offering(mini.project, clone, onto, author) as offer:
        return [SimpleNamespace(**each) for each in make_branches(offer, branch, squash=squash)]
