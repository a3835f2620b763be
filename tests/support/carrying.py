"""Other people's work on the miniature upstream, and carrying it."""

from llama_suffix.stack import carry
from llama_suffix.stack.origins import Origin
from llama_suffix.stack.transaction import Transaction
from llama_suffix.stack.upgrade import Upgrade

from support.miniature import FILES, git, write

ALICE, BOB = "Alice Ärger <alice@example.invalid>", "Bob <bob@example.invalid>"
KERNELS = "ggml/kernels.txt"


def kernels(**lines):
    """The kernels' file with some lines changed, as in kernels(k3="fast")."""
    text = FILES[KERNELS]
    for name, new in lines.items():
        text = text.replace(f"kernel {name[1:]}\n", f"{new}\n")
    return {KERNELS: text}


def commit_as(folder, author, message, files):
    write(folder, {name: text for name, text in files.items() if text is not None})
    for name in (name for name, text in files.items() if text is None):
        (folder / name).unlink()
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--allow-empty", "--author", author, "-m", message)
    return git(folder, "rev-parse", "HEAD")


def branch(repo, name, *commits, start="b100"):
    """Each commit is an author, a message and files. Master is checked out again afterwards."""
    git(repo, "checkout", "--quiet", "-B", name, start)
    tip = [commit_as(repo, *each) for each in commits][-1]
    git(repo, "checkout", "--quiet", "master")
    return tip


def pull_request(mini, number, *commits, start="b100"):
    tip = branch(mini.upstream, "incoming", *commits, start=start)
    git(mini.upstream, "update-ref", f"refs/pull/{number}/head", tip)
    git(mini.upstream, "branch", "-D", "incoming")
    return tip


FASTER = (
    (ALICE, "[SYCL] ggml : speed up kernel 3\n\nIt was slow.", kernels(k3="a faster third kernel")),
    (BOB, "fix", kernels(k3="a faster and correct third kernel") | {"ggml/tuning.txt": "tile size is 16\n"}),
)
PRIVATE = ((BOB, "ggml : secret sauce", kernels(k20="the secret twentieth kernel")),)


def carry_pull_request(mini, number=7, commits=FASTER, **options):
    pull_request(mini, number, *commits)
    return carry.add(mini.project, Origin(pull_request=number), **{"check": False} | options)


def carry_branch(mini, name="sauce", commits=PRIVATE, **options):
    branch(mini.upstream, name, *commits)
    return carry.add(mini.project, Origin.of_branch(str(mini.upstream), name, None), **{"check": False} | options)


def stored(mini):
    """Every patch file, in the order that the manual gives."""
    return [*sorted(mini.root.glob("carried/*/*.patch")), *mini.patches]


def assert_plain_git_am_agrees(mini):
    clone = mini.clone(f"am-{len(list(mini.upstream.parent.iterdir()))}")
    git(clone, "checkout", "--quiet", mini.project.pin.commit)
    git(clone, "am", *stored(mini))
    assert git(clone, "rev-parse", "HEAD^{tree}") == git(mini.tree, "rev-parse", "HEAD^{tree}")


def log(folder, *revisions):
    return git(folder, "log", "--reverse", "--format=%an <%ae>: %s", *revisions).split("\n")


def rebase_tree(mini):
    return mini.project.workspace.nested("rebase").tree


def abort(mini, command):
    with (Upgrade if command == "upgrade" else Transaction).stopped(mini.project, command) as stopped:
        stopped.abort()
