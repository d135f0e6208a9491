"""Rendering the templates, which escape every value."""

from collections.abc import Sequence
from functools import cache
from importlib import resources
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from raysweep.report.formatting import escape_surrogates


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def render_template(name: str, /, **context: Any) -> str:
    return escape_surrogates(_get_environment().get_template(name).render(**context))


def render_page(name: str, /, *, script_names: Sequence[str], **context: Any) -> bytes:
    """Render a template that extends page.html, with the stylesheet, Plotly and `script_names` inlined."""
    scripts = [get_plotlyjs(), *map(_read_asset, script_names)]
    return render_template(name, stylesheet=_read_asset("report.css"), scripts=scripts, **context).encode()


def _read_asset(name: str) -> str:
    return (resources.files(__package__) / "templates" / name).read_text(encoding="utf-8")
