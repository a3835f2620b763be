"""`invoke pr --carried`: one carried item as a branch of its own, with each commit's author and message."""

from dataclasses import replace

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.git import AUTHOR_EMAIL
from llama_suffix.core.project import Project
from llama_suffix.pr.branch_texts import BranchTexts
from llama_suffix.pr.contribution_rules import message_problems
from llama_suffix.pr.offer import CARRIED_PREFIX, Branch, Outcome, PrRequest, offering
from llama_suffix.pr.stack import merged
from llama_suffix.series.carried import find_item
from llama_suffix.series.change import describe


def make_carried_branch(project: Project, request: PrRequest, wanted: str) -> Outcome:
    with offering(project, request) as offer:
        item = find_item(project, wanted).name
        repo, base, clone, name = offer.repo, offer.base, offer.clone, CARRIED_PREFIX + item
        last = merged(repo, base, list(offer.select(lambda change: change.item == item)), offer.templates)
        if last == base:
            raise Failure(f"Upstream has all of {item} already.", "There is nothing to offer.")
        offer.checks.rules(name, last)
        offer.checks.compiles(name, last)
        tip, changes = base, describe(repo, f"{base}..{last}")
        for commit, change in changes.items():
            for problem in message_problems(f"{change.subject}\n\n{change.body}"):
                console.warn(f"Reword {change.subject!r} before you submit it: {problem}.")
            # A plain diff that was carried with no git identity has no author yet.
            author, email = offer.user if change.email == AUTHOR_EMAIL else change.person
            public = replace(change, item=None, author=author, email=email)
            tip = public.commit(repo, repo.tree_of(commit), tip, committer=offer.user)
        repo.copy_commit_to(clone.repo, tip, base)
        update = clone.update(name, tip)
        texts, old = BranchTexts(offer.texts / name), update.previous
        texts.write_description(offer.description_template)
        branch = Branch(
            name=update.branch,
            commit=tip,
            message_written=True,
            discloses=any("assisted-by:" in change.body.lower() for change in changes.values()),
            message_file=None,
            description_file=texts.description_file,
            facts_file=None,
            range_diff=clone.range_diff(f"{base}..{old}", f"{base}..{tip}") if old not in (None, tip) else None,
            left_alone=update.left_alone,
            carry_over=clone.carry_over(update),
        )
        return offer.outcome([branch])
