"""Jinja, set up in one way for generated code, reports, llama-swap entries and fact sheets."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2

from llama_suffix.core.errors import Failure
from llama_suffix.core.reading import read_text

Filters = Mapping[str, Callable[..., Any]]


def environment(folder: Path, filters: Filters) -> jinja2.Environment:
    jinja = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: read_text(folder / name)),
        autoescape=jinja2.select_autoescape(["html.j2"], default_for_string=False),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    jinja.filters.update(filters)
    return jinja


def render(path: Path, values: Mapping[str, object], filters: Filters | None = None) -> str:
    with rendering(path):
        return environment(path.parent, filters or {}).get_template(path.name).render(values)


@contextmanager
def rendering(what: object) -> Iterator[None]:
    """Users edit the templates, and a template can raise anything."""
    try:
        yield
    except Failure:
        raise
    except Exception as error:
        line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise Failure(f"Cannot render {what}{line}: {type(error).__name__} {error}.", "Correct the template.") from None
