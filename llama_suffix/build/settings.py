"""The [sycl], [graft] and [windows] sections of fork.toml."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from llama_suffix.files import Strict

_Options = dict[str, bool | int | str]
_Version = Annotated[str, BeforeValidator(str), Field(pattern=r"^\d{4}(\.\d+)*$")]  # 2026.0 may be typed bare
_Targets = Annotated[
    list[Annotated[str, Field(pattern=r"^[\w.-]+$")]],
    BeforeValidator(lambda value: value.replace(",", " ").split() if isinstance(value, str) else value),
]


class SyclSettings(Strict):
    oneapi_root: str | None = None
    oneapi_version: _Version | None = None
    level_zero_sdk: str | None = None
    fp16: bool = True
    onednn: bool = True
    level_zero: bool = True
    aot: _Targets = Field(default_factory=list)
    cmake: _Options = Field(default_factory=dict)

    def over(self, profile: _Options) -> _Options:
        """A profile's CMake options with these settings: what the user set wins, and a default only fills a gap."""
        switches: dict[str, _Options] = {
            "fp16": {"GGML_SYCL_F16": self.fp16},
            "onednn": {"GGML_SYCL_DNN": self.onednn},
            "level_zero": {"GGML_SYCL_SUPPORT_LEVEL_ZERO_API": self.level_zero},
            "aot": {"GGML_SYCL_DEVICE_ARCH": ",".join(self.aot)},
        }
        options = profile
        for setting, option in switches.items():
            options = options | option if setting in self.model_fields_set else option | options
        return options | self.cmake


class GraftSettings(Strict):
    stock: str | None = None


class WindowsSettings(Strict):
    visual_studio: str | None = None
