"""Build profiles: one small TOML file each in buildenv/."""

import sys
from typing import ClassVar, Literal

from pydantic import Field

from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.core.reading import Strict, read_toml, validate
from llama_suffix.core.settings import CMakeOptions, CMakeValue


class Platform(Strict):
    """What a profile needs on one operating system."""

    cmake: CMakeOptions = Field(default_factory=dict)
    programs: dict[str, str] = Field(default_factory=dict)  # each with the way to install it
    path: list[str] = Field(default_factory=list)  # where they are when PATH lacks them
    runtime: list[str] = Field(default_factory=list)  # folders of libraries, relative to theirs
    loaded_by_name: list[str] = Field(default_factory=list)  # patterns of files that are in no import table
    if_present: list[str] = Field(default_factory=list)


class Profile(Strict):
    format_name: ClassVar[str] = "profile"
    version: Literal[2] = 2
    name: str  # the file's stem
    description: str
    toolchain: Literal["system", "oneapi"] = "system"
    graft: bool = False
    disk_gb: float = Field(default=1, gt=0)
    architectures: list[str] = Field(default_factory=list)  # that icx must know
    cmake: CMakeOptions = Field(default_factory=dict)
    defines: dict[str, str] = Field(default_factory=dict)  # for each option, the macro that shows it took effect
    windows: Platform = Field(default_factory=Platform)
    linux: Platform = Field(default_factory=Platform)

    @property
    def is_intel(self) -> bool:
        return self.toolchain == "oneapi"

    @property
    def here(self) -> Platform:
        return self.windows if sys.platform == "win32" else self.linux


def load_profile(project: Project, name: str | None = None) -> Profile:
    """The profile, with this system's options and the user's merged into its `cmake`."""
    name = name or project.config.build.profile or ("sycl" if sys.platform == "win32" else "cpu")
    known = {path.stem: path for path in project.resource("buildenv").glob("*.toml")}
    if name not in known:
        raise Failure(f"There is no build profile {name!r}.", f"Use --profile with one of: {', '.join(sorted(known))}.")
    profile = validate(Profile, read_toml(known[name], holds_paths=True) | {"name": name}, known[name])
    options = profile.cmake | profile.here.cmake
    options = project.config.sycl.over(options) if profile.is_intel else options
    return profile.model_copy(update={"cmake": options | project.config.build.cmake})


def is_on(value: CMakeValue) -> bool:
    """As CMake reads it."""
    return str(value).upper() not in ("", "0", "OFF", "NO", "FALSE", "N", "IGNORE", "NOTFOUND")
