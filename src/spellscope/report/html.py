"""Filling the templates of pages. Whatever goes into one stays text."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def visible(text: Any) -> str:
    """Control characters and undecodable bytes as escapes."""
    return "".join(c if c.isprintable() and c != "\ufffd" else ascii(c)[1:-1] for c in str(text))


def render(template: str, /, **values: Any) -> str:
    loader = PackageLoader(__package__, "")
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    pages.filters["visible"] = visible
    return pages.get_template(template).render(**values)
