"""What a report is made of. The page and the Prefect UI each render it in their own way."""

from dataclasses import dataclass, field
from typing import Any

from draftmill.report.labelling import Labelled

Cell = str | int | float | None


@dataclass(frozen=True)
class Table:
    key: str
    title: str
    columns: list[str]
    rows: list[list[Cell]]
    note: str = ""

    def records(self) -> list[dict[str, Cell]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]


@dataclass(frozen=True)
class Chart:
    key: str
    title: str
    image: str
    """A data URI, of all its panels in a row."""
    panels: tuple[str, ...] = ()
    """Each is drawn alone, so that a narrow page can stack them."""
    note: str = ""
    """This says in a sentence what the chart shows."""


@dataclass
class DatasetSection:
    name: str
    tables: list[Table] = field(default_factory=list)
    chart: Chart | None = None
    samples: list[tuple[str, Labelled]] = field(default_factory=list)
    """Each with why it is shown."""
    fault: str | None = None
    """Why some of it could not be read."""


@dataclass
class Content:
    model: str
    revision: str
    failure: str | None
    serve_commands: dict[str, str]
    """These are kept by the drafter's name."""
    advice: str | None = None
    headline: list[tuple[str, str]] = field(default_factory=list)
    overview: list[Table] = field(default_factory=list)
    datasets: list[DatasetSection] = field(default_factory=list)
    drafter_charts: list[Chart] = field(default_factory=list)
    drafter_tables: list[Table] = field(default_factory=list)
    costs: list[Table] = field(default_factory=list)
    recipe: str = ""
    built: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    answers: list[tuple[str, str]] = field(default_factory=list)
    """Each follows its question."""
    command: str | None = None
    """The recommended one."""
