"""The environment that a server is started with."""

import os
import sys
from collections.abc import Mapping

from llama_suffix.host.vendor_scripts import without_prompt_variables


def inherited_environment() -> dict[str, str]:
    """Our environment without the variables that would act as hidden server flags."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_ARG_", "LLAMA_API_KEY"))}


_LIBRARY_VARIABLES = ("LD_LIBRARY_PATH", "LD_PRELOAD", "OCL_ICD_FILENAMES", "GGML_BACKEND_PATH")


def bare_environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """What a service would start the server with: no toolchain, whose libraries could hide a gap in the stage."""
    env = without_prompt_variables({**inherited_environment(), **(extra or {})})
    windows = env.get("SYSTEMROOT", r"C:\Windows")
    path = rf"{windows}\System32;{windows}" if sys.platform == "win32" else os.defpath
    kept = {name: value for name, value in env.items() if name not in _LIBRARY_VARIABLES}
    return kept | {"PATH": path, "GGML_NO_BACKTRACE": "1"}
