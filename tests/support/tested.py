"""This checkout's series on the newest commit that it is tested on, moved there as a user would."""

from llama_suffix.core import fingerprints
from llama_suffix.core.files import locked, remove, write_atomic
from llama_suffix.core.project import RESOURCES, Project
from llama_suffix.stack import rebase
from llama_suffix.stack.releases import files_under


def moved_to_tested(checkout):
    """The project is kept in the work folder, so that a later run compiles only what has changed."""
    root, files = checkout.workspace.root / "tested", files_under(checkout.root)
    stamp, wanted = root / "made-from", fingerprints.of_values(files)
    with locked(root / "lock", "the project at the tested commit"):
        if not (stamp.exists() and stamp.read_text() == wanted):
            for name in (stamp.name, *RESOURCES):
                remove(root / name)
            for name, content in files.items():
                write_atomic(root / name, content)
            remove(Project.at(root).workspace.rebase_state.parent)
            rebase.start(Project.at(root), "tested", None)
            write_atomic(stamp, wanted)
    return Project.at(root)
