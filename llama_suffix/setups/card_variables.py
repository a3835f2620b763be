"""What the user's set-up tells the cards' run-time, such as which cards to use."""

import os

from llama_suffix.core.project import Project
from llama_suffix.llama.devices import LEVEL_ZERO, OPENCL
from llama_suffix.setups.resolution import configured_card_variables


def card_environment(project: Project) -> dict[str, str]:
    """The variables that the user's servers run with, such as a device selector."""
    return configured_card_variables(project) | {name: str(value) for name, value in project.config.measure.env.items()}


def sycl_backend_wanted(project: Project) -> str:
    """Level Zero, unless the user's own selector asks for OpenCL alone."""
    selector = (os.environ | card_environment(project)).get("ONEAPI_DEVICE_SELECTOR", "").lower()
    asked = {term.strip().partition(":")[0] for term in selector.split(";") if "!" not in term}
    return OPENCL if asked == {OPENCL} else LEVEL_ZERO
