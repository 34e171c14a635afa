"""Rendering the templates in page/, and bundling a page into one file."""

from __future__ import annotations

import dataclasses
import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2

from dgcytof.core.message_formatting import format_count
from dgcytof.io.atomic_write import atomic_path
from dgcytof.io.result_files import REPORT
from dgcytof.io.safe_text import FORMULA
from dgcytof.report.figure import STYLE, Json

_ASSETS = Path(__file__).with_name("page")
_DIRECTORY_PREFIX = re.compile(r"""(?<![^\s"'(=])(?:[A-Za-z]:[/\\]|/|\\\\)(?:[^/\\\s][^/\\:\n]*[/\\])+""")


def render_template(template: str, **context: Any) -> str:
    """Render `template`, escaping every value in `context`."""
    return _create_environment().get_template(template).render(context)


def render_standalone_page(template: str, data: Json, **context: Any) -> bytes:
    """Render a page that embeds its styles, its scripts and the `data` that they draw."""
    serialized = json.dumps(
        data | {"style": STYLE, "formula": FORMULA.pattern},
        default=_get_fields,
        separators=(",", ":"),
        allow_nan=False,
    )
    # With no "<" in it, nothing in the data can end its script element.
    page = render_template(
        template, data=serialized.replace("<", "\\u003c"), plotly=_read_plotly_js(), **context
    )
    return page.encode(errors="replace")


def write_page(directory: Path, page: bytes) -> Path:
    with atomic_path(directory / REPORT) as temporary:
        temporary.write_bytes(page)
    return directory / REPORT


def strip_directories(text: str) -> str:
    """Reduce each absolute path in `text` to its file name, since directory names can identify people."""
    return _DIRECTORY_PREFIX.sub("", text)


def format_percentage(fraction: float) -> str:
    """Format `fraction` as a percentage that rounds to 0% or 100% only if it is exactly that."""
    if 0 < fraction < 0.0001:
        return "<0.01%"
    if 0.999 < fraction < 1:
        return ">99.9%"
    return f"{fraction:.{0 if fraction in (0, 1) else 2 if fraction < 0.01 else 1}%}"


def _get_fields(item: Any) -> Json:
    return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}


def _read_plotly_js() -> str:
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'plotly'", name="plotly")
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


@cache
def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["asset"] = lambda name: (_ASSETS / name).read_text(encoding="utf-8")
    environment.filters |= {
        "counted": format_count,
        "percent": format_percentage,
        "score": lambda value: "n/a" if value is None else f"{value:.4f}",
        "thousands": "{:,}".format,
        "strip_directories": strip_directories,
    }
    return environment
