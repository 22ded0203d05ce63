"""Fills the pages' templates. Every value is escaped, so that a user's text stays text."""

import time
from collections.abc import Iterator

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
