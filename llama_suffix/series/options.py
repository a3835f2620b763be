"""The server's --spec-suffix-* options, declared once in templates/options.toml."""

from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, StrictFloat, StrictInt, model_validator

from llama_suffix.core.reading import Strict

_NAME = r"^[a-z][a-z0-9]*(-[a-z0-9]+)*$"
_Bound = Annotated[StrictInt | StrictFloat, Field(gt=-(2**31), lt=2**31)]  # C++ holds it in 32 bits
_VALUE_TYPES: dict[str, tuple[type, ...]] = {
    "int": (int,),
    "float": (int, float),
    "bool": (bool,),
    "string": (str,),
    "choice": (str,),
    "paths": (list,),
}
_CPP_KEYWORDS = {"auto", "bool", "case", "class", "const", "default", "delete", "double", "float", "inline", "int"}
_CPP_KEYWORDS |= {"long", "new", "private", "public", "short", "static", "switch", "template", "this", "union"}


class Option(Strict):
    name: str = Field(pattern=_NAME)
    type: Literal["int", "float", "bool", "string", "choice", "paths"]
    help: str = Field(min_length=1)
    default: StrictBool | StrictInt | StrictFloat | str | list[str] = Field(default_factory=list)
    min: _Bound | None = None
    max: _Bound | None = None
    choices: list[str] = Field(default_factory=list)
    at_most: str | None = None
    group: str = "core"

    @property
    def flag(self) -> str:
        return f"--spec-suffix-{self.name}"

    @property
    def member(self) -> str:
        return self.name.replace("-", "_")

    @property
    def env(self) -> str:
        return f"LLAMA_ARG_SPEC_SUFFIX_{self.member.upper()}"

    @property
    def numeric(self) -> bool:
        return self.type in ("int", "float")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.member in _CPP_KEYWORDS:
            raise ValueError(f"{self.name} is a C++ keyword")
        if type(self.default) not in _VALUE_TYPES[self.type]:
            raise ValueError(f"{self.name} needs a default of type {self.type}")
        if (self.type == "choice" or self.choices) and self.default not in self.choices:
            raise ValueError(f"the default of {self.name} is not one of its choices")
        if not self.numeric:
            if (self.min, self.max, self.at_most) != (None, None, None):
                raise ValueError(f"{self.name} is not a number, so it cannot have a range")
        elif self.min is None or self.max is None or {type(self.min), type(self.max)} - set(_VALUE_TYPES[self.type]):
            raise ValueError(f"{self.name} needs min and max of type {self.type}")
        elif not self.min <= float(str(self.default)) <= self.max:
            raise ValueError(f"the default of {self.name} is outside {self.min} to {self.max}")
        return self


class Options(Strict):
    version: Literal[1] = 1
    option: list[Option]

    @model_validator(mode="after")
    def _check(self) -> Self:
        by_name = {each.name: each for each in self.option}
        for each in self.option:
            if by_name[each.name] is not each:
                raise ValueError(f"{each.name} is declared twice")
            if each.at_most:
                limit = by_name.get(each.at_most)
                if limit is None or not limit.numeric:
                    raise ValueError(f"at_most of {each.name} names no numeric option")
                if float(str(each.default)) > float(str(limit.default)):
                    raise ValueError(f"the default of {each.name} is above that of {limit.name}")
        return self
