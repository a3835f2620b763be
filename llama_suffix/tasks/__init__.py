"""The commands. They only parse and print, and import their steps when they run so that start-up stays quick."""

import importlib
import pkgutil

from invoke.collection import Collection
from invoke.tasks import Task


def collection() -> Collection:
    commands = Collection()
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        for member in vars(importlib.import_module(module.name)).values():
            if isinstance(member, Task):
                commands.add_task(member)
    return commands
