"""The one place where what an earlier release stored is brought up to date, on loading. The file stays as it is.

To change a format, raise its model's `version: Literal[2] = 2`, give the model a `format_name: ClassVar[str]`, and
add a function to STEPS. A step is pure, and leaves `version` to `migrated`. A file with no version has version 1.
"""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from llama_suffix.core.errors import Failure

Document = dict[str, Any]

# By the format's name and the version that the step reads.
STEPS: dict[tuple[str, int], Callable[[Document], Document]] = {}


def migrated(model: type[BaseModel], document: object, origin: object) -> object:
    """The parsed file, in the model's current version."""
    if "version" not in model.model_fields or not isinstance(document, dict):
        return document
    current, stored = model.model_fields["version"].default, document.get("version", 1)
    if type(stored) is not int or stored < 1:
        cause = "is in quotes" if isinstance(stored, str) else "is not a whole number from 1 up"
        raise Failure(f"The version in {origin} {cause}.", "Write the number bare, as in `version = 1`.")
    if stored > current:
        raise Failure(
            f"{origin} is from a newer release: it has version {stored}, and this release reads up to {current}.",
            "Update llama-suffix.",
        )
    for version in range(stored, current):
        step = STEPS[model.format_name, version]  # type: ignore[attr-defined]
        try:
            document = step(document) | {"version": version + 1}
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Failure(f"{origin} is damaged: it is not as version {version} was.", "Move the file away.") from error
    return document
