"""Build profiles: one small TOML file each in buildenv/."""

import sys
from typing import Literal

from pydantic import Field

from llama_suffix.config import CMakeValue
from llama_suffix.errors import Failure
from llama_suffix.files import Strict, read_toml, validate
from llama_suffix.project import Project


class Profile(Strict):
    version: Literal[1] = 1
    name: str  # the file's stem
    description: str
    cmake: dict[str, CMakeValue] = Field(default_factory=dict)


def default_profile(project: Project, platform: str = sys.platform) -> str:
    return project.config.build.profile or ("sycl" if platform == "win32" else "cpu")


def load_profile(project: Project, name: str | None) -> Profile:
    name = name or default_profile(project)
    known = {path.stem: path for path in project.resource("buildenv").glob("*.toml")}
    if name not in known:
        raise Failure(f"There is no profile {name!r}.", f"Use --profile with one of: {', '.join(sorted(known))}.")
    return validate(Profile, read_toml(known[name]) | {"name": name}, known[name])
