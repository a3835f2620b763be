"""Which devices a server really uses, read from its `-lv 4` log."""

import re
from dataclasses import dataclass
from itertools import chain, repeat

_USING = re.compile(r"using device (\S+) \((.*)\) \([^()]*\) - \d+ MiB free")
_META = re.compile(r"Meta\((.*)\)")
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
        names = ", ".join(f"{device.name} {device.description}" for device in self.devices)
        return f"{self.backend} ({names})" if names else self.backend


def _cards_of(name: str, description: str) -> list[tuple[str, str]]:
    """`-sm tensor` joins the cards into one device, as in `Meta(SYCL0,SYCL1) (Meta(Arc B70,Arc B70))`."""
    if not _META.fullmatch(name):
        return [(name, description)]
    names, joined = (_META.sub(r"\1", each) for each in (name, description))
    descriptions = re.split(r",(?! )", joined)  # a comma inside a description has a space after it
    return list(zip(names.split(","), chain(descriptions, repeat("")), strict=False))


def parse_devices(log_text: str) -> Devices:
    # A device is announced even with -ngl 0, when it gets no layer.
    if not any(int(count) for count in _OFFLOADED.findall(log_text)):
        return Devices()
    used = dict(card for device in _USING.findall(log_text) for card in _cards_of(*device))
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
