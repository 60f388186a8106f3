"""Renders the HTML templates. Each page is a single file with embedded images and escaped text."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from clbench.reports.tables.table import MISSING
from clbench.utils.files import write_atomically


def write_page(template: str, path: Path, **values: Any) -> None:
    """Renders `template`, a file in this package, with `values` and writes it to `path`."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader("clbench.reports.html", ""), autoescape=True)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    page = environment.get_template(template).render(missing=MISSING, **values)
    write_atomically(path, page.encode())
