"""Which devices a server really uses, read from its `-lv 4` log."""

import re
from dataclasses import dataclass

_USING = re.compile(r"using device (\S+) \((.*)\) \([^()]*\) - \d+ MiB free")
# `-sm tensor` uses one device, named `Meta()`, and lists its cards before. With `-dev` they have no description.
_IN_TENSOR_SPLIT = re.compile(r": - device \d+: (\S+)(?: \((.*)\))?")
_OFFLOADED = re.compile(r"offloaded (\d+)/\d+ layers to GPU")
_SYCL_ROW = re.compile(r"\|\s*(\d+)\|\s*\[(?:ext_oneapi_)?(\w+):(\w+):\d+\]\|")
_NOT_LEVEL_ZERO = re.compile(r"SYCL GPU device (\d+) does not use Level Zero backend")

CPU = "cpu"
LEVEL_ZERO = "level_zero"
OPENCL = "opencl"


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    backend: str


@dataclass(frozen=True)
class Devices:
    """The devices that hold the model's layers; none means the CPU."""

    devices: tuple[Device, ...] = ()

    @property
    def backend(self) -> str:
        """`cpu`, `level_zero`, `opencl`, `cuda`, `vulkan` and so on; a mix is joined with `+`."""
        return "+".join(sorted({device.backend for device in self.devices})) or CPU

    def __str__(self) -> str:
        names = ", ".join(f"{device.name} {device.description}".strip() for device in self.devices)
        return f"{self.backend} ({names})" if names else self.backend


def parse_devices(log_text: str) -> Devices:
    # A device is announced even with -ngl 0, when it gets no layer.
    if not any(int(count) for count in _OFFLOADED.findall(log_text)):
        return Devices()
    announced = [*_IN_TENSOR_SPLIT.findall(log_text), *_USING.findall(log_text)]
    used = {name: description for name, description in announced if not name.startswith("Meta(")}
    # Under the default `--fit on` ggml-sycl's table is not logged, but its warning about any other back end is.
    sycl = {name: LEVEL_ZERO for name in used if name.startswith("SYCL")}
    sycl |= {f"SYCL{index}": OPENCL for index in _NOT_LEVEL_ZERO.findall(log_text)}
    for index, backend, kind in _SYCL_ROW.findall(log_text):
        sycl[f"SYCL{index}"] = CPU if kind == CPU else backend
    return Devices(
        tuple(
            Device(name, description.strip(), sycl.get(name, name.rstrip("0123456789").lower()))
            for name, description in used.items()
        )
    )
