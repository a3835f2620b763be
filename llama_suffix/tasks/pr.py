"""The pr command."""

from pathlib import Path

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.tasks.arguments import find_project, flag
from llama_suffix.tasks.command import command

_BEFORE_YOU_SUBMIT = """\
Before you submit:
- This series is model-written. Upstream allows that only if you disclose it and can explain every line.
- Upstream closes pull requests whose description, commit messages or replies a model wrote, and automated ones.
- A feature starts with an issue, and a new contributor may have one pull request open.
- Review the code by hand first. facts.md gives the time that upstream expects you to spend.
- If a pull request for the same change is open, work with its author. facts.md names the related ones.
Nothing was pushed or opened."""
_BEFORE_YOU_SUBMIT_YOUR_OWN = """\
Before you submit, make sure that the other authors agree, and disclose it if a model wrote any of the code.
Nothing was pushed or opened."""


@command(json=True)
def pr(
    clone: str | None = flag("Your clone of upstream; by default the work tree, if it came from git."),
    onto: str | None = flag("The commit, tag or branch of that clone to start from; by default the pin."),
    author: str | None = flag('"Name <address>"; by default git\'s user.name and user.email.'),
    branch: str | None = flag("Make and check only the branch of this group of patches/groups.toml, such as core."),
    squash: bool = flag("Make one branch with the whole series, in place of the stack.", False),
    carried: str | None = flag("Make a branch of this carried item alone, with its commits and their authors."),
    folder: str | None = flag("Where your messages and fact sheets are kept; by default .work/pull-requests."),
) -> None:
    """Prepare local branches for pull requests to llama.cpp. It never pushes or opens anything."""
    from llama_suffix.pr.branches import make_branches, make_carried_branch
    from llama_suffix.pr.offer import offering

    if squash + (carried is not None) + (branch is not None) > 1:
        raise Failure("--branch, --squash and --carried each choose what is made.", "Give only one of them.")
    clone_path, folder_path = (Path(each).expanduser().resolve() if each else None for each in (clone, folder))
    with offering(find_project(), clone_path, onto, author, folder_path) as offer:
        made = make_branches(offer, branch, squash=squash) if carried is None else [make_carried_branch(offer, carried)]
    first, reminder = made[0], _BEFORE_YOU_SUBMIT if carried is None else _BEFORE_YOU_SUBMIT_YOUR_OWN
    if console.out.quiet:
        console.note(reminder)
    lines = [f"Branches in {offer.clone.repo.path}, on {offer.base[:12]}:"]
    for each in made:
        lines += ["", f"{each['name']} ({each['commit'][:12]})"]
        lines += [f"  facts:       {each['facts_file']}"] if each["facts_file"] else []
        lines.append(f"  description: {each['description_file']} (yours to write)")
        if not each["message_written"]:
            lines.append(f"  You must still write its commit message in {each['message_file']}, and run this again.")
        elif not each["discloses"] and carried is None:
            lines.append("  Its message has no `Assisted-by:` line; upstream requires you to disclose the model.")
        if each["left_alone"]:
            lines.append(f"  {each['left_alone']} has work of yours and was left alone. To move that work:")
            lines.append(f"    {each['carry_over']}")
        if each["range_diff"]:
            lines += ["  Changed since the last run, for reviewers:", each["range_diff"]]
    when = "" if first["message_written"] and not first["left_alone"] else ", once you have done what it asks above"
    submit = offer.how_to_submit(first["left_alone"] or first["name"])
    lines += ["", reminder, "", f"For {first['name']}{when}:", *(f"  {step}" for step in submit.values())]
    report = {"clone": offer.clone.repo.path, "base": offer.base, "branches": made, "left_out": offer.left_out}
    console.result("\n".join(lines), report | submit)
