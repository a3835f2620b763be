"""The [sycl], [graft] and [windows] sections of fork.toml."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from llama_suffix.files import Strict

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
    cmake: dict[str, bool | int | str] = Field(default_factory=dict)

    @property
    def options(self) -> dict[str, bool | int | str]:
        return {
            "GGML_SYCL_F16": self.fp16,
            "GGML_SYCL_DNN": self.onednn,
            "GGML_SYCL_SUPPORT_LEVEL_ZERO_API": self.level_zero,
            "GGML_SYCL_DEVICE_ARCH": ",".join(self.aot),
        }


class GraftSettings(Strict):
    stock: str | None = None


class WindowsSettings(Strict):
    visual_studio: str | None = None
