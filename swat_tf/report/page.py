"""Fills a template. Every page extends `base.html`, and `parts.html` has the macros that pages share."""

import functools
import importlib
from pathlib import Path
from typing import Any

from swat_tf.core import checks
from swat_tf.results import interval
from swat_tf.results.display import percent, printable
from swat_tf.storage import atomic


def check_installed() -> None:
    """Raises, with the install command, if a report couldn't be written. Call it before long work."""
    with checks.needs_extra("report"):
        for name in ("jinja2", "matplotlib", "sklearn"):
            importlib.import_module(name)


def render(template: str, **context: Any) -> str:
    """One page. `base.html` takes `title`, and `facts`: labels and values for under the title."""
    check_installed()
    return _environment().get_template(template).render(context)


def write(path: atomic.Location, html: str) -> Path:
    atomic.write_bytes(path, html.encode())
    return Path(path).expanduser()


def number(value: float) -> str:
    return "—" if value != value else f"{value:.4g}"


@functools.cache
def _environment() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("swat_tf.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda v: printable(v) if isinstance(v, str) and not hasattr(v, "__html__") else v,
    )
    environment.filters.update(
        percent=functools.partial(percent, missing="—"),
        number=number,
        thousands="{:,}".format,
        interval=lambda accuracy, count: " to ".join(map(percent, interval(accuracy, count))),
    )
    return environment
