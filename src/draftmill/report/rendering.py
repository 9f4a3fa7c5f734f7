"""A report as a page, and as Prefect artifacts. In both, text from a dataset is only ever text."""

import re
import unicodedata
from importlib import resources
from typing import Any

import jinja2

from draftmill import __version__
from draftmill.report.content import Cell, Content, Table
from draftmill.runtime.excerpts import shortened
from draftmill.runtime.hashing import digest

SHOWN_CHARACTERS = 1500


def to_html(content: Content) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_visible
    )
    environment.filters |= {"cell": _cell, "excerpt": lambda text: shortened(text, SHOWN_CHARACTERS)}
    source = resources.files("draftmill.report").joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(source).render(report=content, version=__version__)


def to_ui_artifacts(content: Content) -> list[dict[str, Any]]:
    """Lists the UI's artifacts. They have only counts and names, since users' text stays in the store."""
    tables = [*content.overview, _all_findings(content), *content.drafter_tables, *content.costs]
    charts = [*(section.chart for section in content.datasets if section.chart), *content.drafter_charts]
    blocks = [("The run failed", content.failure), ("Which drafter", content.advice)]
    blocks += [(f"Serve the {name} drafter", command) for name, command in content.serve_commands.items()]
    markdown = "\n\n".join(f"### {title}\n\n{as_code(text)}" for title, text in blocks if text)
    return [
        *(
            {"type": "table", "key": artifact_key(t.key), "description": as_inline(t.title), "data": t.records()}
            for t in tables
            if t.rows
        ),
        *(
            {"type": "image", "key": artifact_key(c.key), "description": as_inline(c.title), "data": c.image}
            for c in charts
        ),
        {"type": "markdown", "key": artifact_key("summary"), "description": "Summary", "data": markdown},
    ]


def as_code(text: str) -> str:
    """The fence is longer than any run of backticks in the text, so nothing in it can end the block."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{_visible(text)}\n{fence}"


def as_plain(text: str) -> str:
    """Escapes all that Markdown would act on, for a place where the UI shows no code blocks."""
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", _visible(text))


def as_inline(name: str) -> str:
    return name.replace("_", "\\_")


def _all_findings(content: Content) -> Table:
    rows = [
        [section.name, *row[:3]]
        for section in content.datasets
        for table in section.tables
        if table.key.startswith("findings-")
        for row in table.rows
    ]
    return Table("findings", "Findings", ["Dataset", "Code", "Severity", "Samples"], rows)


def artifact_key(name: str) -> str:
    """Prefect allows only lower case, digits and dashes."""
    plain = re.sub("[^a-z0-9]+", "-", name.lower()).strip("-")
    return f"draftmill-{plain}" if name.isascii() else f"draftmill-{plain}-{digest(name)[:6]}"


def _cell(value: Cell) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.2f}"
    return "\N{EN DASH}" if value is None else value


def _visible(value: Any) -> Any:
    """Control characters as escapes, with those that would turn the direction of the text around them."""
    if type(value) is not str or value.isprintable():
        return value
    hidden = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}
    return "".join(
        ascii(char)[1:-1]
        if char not in "\n\t"
        and (unicodedata.category(char) in ("Cc", "Cs") or unicodedata.bidirectional(char) in hidden)
        else char
        for char in value
    )
