"""Graphics cards as the system lists them, whatever state their drivers and run-times are in."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from llama_suffix.core import process
from llama_suffix.core.errors import Failure

INTEL, NVIDIA, AMD = "8086", "10de", "1002"

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_DISPLAY_CLASS = "0x03"


def vendors() -> set[str] | None:
    """The PCI vendor ids of the cards, or None where the system will not say."""
    with suppress(Failure, OSError):
        return _on_windows() if sys.platform == "win32" else _on_linux()
    return None


def _on_windows() -> set[str]:
    powershell = Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32/WindowsPowerShell/v1.0/powershell.exe")
    query = "(Get-CimInstance Win32_VideoController -ErrorAction Stop).PNPDeviceID"
    listing = process.run([powershell, "-NoProfile", "-NonInteractive", "-Command", query], timeout=60).stdout
    return {vendor.lower() for vendor in re.findall(r"PCI\\VEN_(\w{4})", listing)}


def _on_linux() -> set[str]:
    return {
        (device / "vendor").read_text().strip().removeprefix("0x")
        for device in _PCI_DEVICES.glob("*")
        if (device / "class").read_text().startswith(_DISPLAY_CLASS)
    }
