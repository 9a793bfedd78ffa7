"""Writes a page. A page has no script, and its content security policy forbids all network requests."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from vlm_grpo import __version__
from vlm_grpo.core.files import write_atomically
from vlm_grpo.core.findings import printable
from vlm_grpo.tools.report import charts


def write_page(template: str, path: Path, **values: Any) -> None:
    style = Markup(Path(__file__).with_name("page.css").read_text(encoding="utf-8"))
    page = _environment().get_template(template).render(values, plot=charts, style=style, version=__version__)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, page)


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("vlm_grpo.tools.report", "."),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
