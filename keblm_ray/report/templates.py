"""Fills the pages' templates. Every value is escaped, so that a user's text stays text."""

import time
from collections.abc import Iterator, Sequence

import jinja2

from keblm_ray.runs.status import duration


def render(template: str, **values: object) -> Iterator[str]:
    """Yields a page in parts."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(count="{:,.0f}".format, share="{:.1%}".format, duration=duration)
    written = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
    return templates.get_template(template).generate(written=written, **values)


def render_cell(
    *,
    warnings: Sequence[str] = (),
    sentences: Sequence[str] = (),
    documents: Sequence[object] = (),
    tables: Sequence[object] = (),
    remarks: Sequence[str] = (),
) -> str:
    """Returns these parts, in this order, as a notebook's output whose styles stay within it."""
    parts = {"warnings": warnings, "sentences": sentences, "documents": documents}
    return "".join(render("cell.html", **parts, tables=tables, remarks=remarks))
