"""A dataset as a stream of prompts, with every row accounted for."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

from draftmill.errors import DataError
from draftmill.prompts.batches import draw_joined_rows
from draftmill.prompts.drawing import draw_rows
from draftmill.prompts.formats.answers import row_format_of
from draftmill.prompts.formats.logs.outcomes import check_kept_whole
from draftmill.prompts.formats.paths import is_path
from draftmill.prompts.prompt import Conversation, Prompt
from draftmill.prompts.rows import (
    DuplicateError,
    FilteredError,
    Place,
    RejectKind,
    Row,
    UnusableRowError,
    column_name,
)
from draftmill.prompts.shots import Shots
from draftmill.prompts.sources.files import Source
from draftmill.recipe import DatasetSettings
from draftmill.runtime.excerpts import without_quotes
from draftmill.runtime.hashing import digest

_ROWS_WITH_ANSWERS = 20
MOST_JUNK_ROWS = 10_000
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False)

Prepared = TypeVar("Prepared")


@dataclass(frozen=True)
class Kept(Generic[Prepared]):
    place: Place
    turn: int
    """Which of the row's answered turns it is, from 1."""
    prompt: Prompt
    prepared: Prepared


@dataclass(frozen=True)
class Reject:
    place: Place
    turn: int
    kind: RejectKind
    reason: str
    row_kept: bool = False
    """Only this turn is set aside: another of its row became a prompt. Turn 0 is what precedes the first question."""

    @property
    def for_logs(self) -> str:
        return f"{self.place}: {without_quotes(self.reason)}"


@dataclass(frozen=True)
class _Parsed:
    place: Place
    group: str | None
    conversation: Conversation | UnusableRowError


@dataclass
class Tally:
    """`rows_read` is `rows_kept` plus all of `rows_set_aside`."""

    rows_read: int = 0
    rows_kept: int = 0
    rows_set_aside: Counter[RejectKind] = field(default_factory=Counter)
    prompts: int = 0
    turns_set_aside: Counter[RejectKind] = field(default_factory=Counter)
    """Of rows that were kept."""

    @classmethod
    def from_stats(cls, stats: Mapping[str, Any]) -> Self:
        rows, turns = Counter(stats["rows_set_aside"]), Counter(stats["turns_set_aside"])
        return cls(stats["rows_read"], stats["rows_kept"], rows, stats["prompts"], turns)

    def describe(self) -> str:
        def by_kind(counts: Counter[RejectKind]) -> str:
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in sorted(counts.items()))
            return f"{counts.total():,} set aside" + (f" ({kinds})" if kinds else "")

        rows = f"{self.rows_read:,} rows read = {self.rows_kept:,} kept + {by_kind(self.rows_set_aside)}"
        turns = f", and of their other turns {by_kind(self.turns_set_aside)}" if self.turns_set_aside else ""
        alike = self.rows_set_aside["duplicate"] > self.rows_read / 2
        hint = ". Most rows begin alike: see `turn` and `later_turns`" if alike else ""
        return f"{rows}; those kept gave {self.prompts:,} prompts{turns}{hint}"

    @property
    def unusable_share(self) -> float:
        wanted = self.rows_read - self.rows_set_aside["filtered"]
        return self.rows_set_aside["unusable"] / wanted if wanted else 0


class PromptReader(Generic[Prepared]):
    """`prepare` sees each new prompt, and raises `UnusableRowError` to set it aside.

    An error quotes the file only if it `may_quote`, since most errors are logged.
    """

    def __init__(
        self,
        dataset: DatasetSettings,
        source: Source,
        prepare: Callable[[Prompt], Prepared],
        *,
        may_quote: bool = False,
    ) -> None:
        self._may_quote = may_quote
        self._dataset, self._source, self._prepare = dataset, source, prepare
        self._format = row_format_of(dataset)
        self._where = {column_name(name): {*map(_plain, values)} for name, values in dataset.where.items()}
        self._quota = dataset.limit if dataset.is_sampled else None
        self._first_places: dict[str, Place] = {}
        self._shots = Shots()
        self.tally = Tally()
        self.open_questions = 0
        """Rows whose last turn awaits an answer, and is left out though the recipe chose no turn."""

    def __iter__(self) -> Iterator[Kept[Prepared] | Reject]:
        try:
            yield from self._read()
        except DataError as error:
            if self._may_quote or (message := without_quotes(str(error))) == str(error):
                raise
            raise type(error)(f"{message}. `draftmill prompts` shows the text") from None

    def _read(self) -> Iterator[Kept[Prepared] | Reject]:
        draw = draw_joined_rows if self._dataset.imports_answers else draw_rows
        tally = self.tally
        with closing(draw(self._source, self._dataset)) as rows:
            for row in self._shots.reading_ahead(map(self._parse, rows), self._questions):
                items = list(self._account(row.place, list(self._outcomes(row))))
                yield from items
                if tally.prompts == self._quota:
                    return
                unusable = tally.rows_set_aside["unusable"]
                last = items[-1] if items else None
                is_junk = unusable >= MOST_JUNK_ROWS and tally.unusable_share > max(0.5, self._dataset.max_rejected)
                if is_junk and isinstance(last, Reject):
                    raise DataError(
                        f"{unusable:,} of the first {tally.rows_read:,} rows can't be used, so the rest of "
                        f"{self._dataset.source} is not read, unless max_rejected is 1; {last.place}: {last.reason}"
                    )

    @property
    def envelopes(self) -> Counter[str]:
        """Counts the rows so far by the known envelope that they came in."""
        return self._format.envelopes

    def check_named_columns(self) -> None:
        """Runs after reading. A row may lack an optional column, but if all do, its name is misspelt."""
        if self.tally.rows_kept and (unseen := self._format.unseen_columns):
            raise DataError(f"no row has the column {min(unseen)}, which `columns` names")

    def _account(
        self, place: Place, outcomes: list[Kept[Prepared] | tuple[int, UnusableRowError]]
    ) -> Iterator[Kept[Prepared] | Reject]:
        kept = [outcome for outcome in outcomes if isinstance(outcome, Kept)]
        failed = [outcome for outcome in outcomes if isinstance(outcome, tuple)]
        self.tally.rows_read += 1
        self.tally.rows_kept += bool(kept)
        yield from kept
        for turn, error in failed if kept else failed[:1]:
            (self.tally.turns_set_aside if kept else self.tally.rows_set_aside)[error.kind] += 1
            # A reason may quote the row, and must be storable whatever that holds.
            yield Reject(place, turn, error.kind, str(error).encode(errors="backslashreplace").decode(), bool(kept))

    def _parse(self, row: Row) -> _Parsed:
        try:
            if row.fault:
                raise UnusableRowError(row.fault)
            value = self._format.with_paths(row.value)
            columns = {}
            if isinstance(value, dict) and (self._where or self._dataset.group_by):
                columns = {column_name(key): cell for key, cell in value.items()}
            self._filter(columns)
            conversation = self._format.conversation(value)
            return _Parsed(row.place, self._group(columns), conversation)
        except UnusableRowError as error:
            return _Parsed(row.place, None, _true_reason(error, row.value))

    def _questions(self, row: _Parsed) -> list[str]:
        """Gives the user turns of the row's main prompt, unless its side of the split is settled."""
        if row.group or isinstance(conversation := row.conversation, UnusableRowError):
            return []
        length = conversation.prompt_lengths()[-1 if self._dataset.turn == "last" else 0]
        return Prompt(conversation.messages[:length]).texts("user")

    def _outcomes(self, row: _Parsed) -> Iterator[Kept[Prepared] | tuple[int, UnusableRowError]]:
        conversation = row.conversation
        if isinstance(conversation, UnusableRowError):
            yield 1, conversation
            return
        lengths = conversation.prompt_lengths()
        if len(lengths) > 1 and lengths[-1] == len(conversation.messages) and not conversation.answers:
            self.open_questions += not {"turn", "later_turns"} & self._dataset.model_fields_set
        for turn in self._turns(conversation, len(lengths)):
            messages = conversation.messages[: lengths[turn - 1]]
            group = row.group or (self._shots.question_of(Prompt(messages).texts("user")) if messages[1:] else None)
            for answer in conversation.answers.get(lengths[turn - 1]) or (conversation.texts.get(len(messages)),):
                if self.tally.prompts == self._quota:
                    return
                prompt = Prompt(messages, conversation.tools, group, answer, conversation.template_args)
                try:
                    yield Kept(row.place, turn, prompt, self._admit(prompt, row.place))
                except UnusableRowError as error:
                    yield turn, error
        if conversation.fault and (self._dataset.later_turns or self._dataset.turn == "last"):
            yield len(lengths) + 1, UnusableRowError(conversation.fault)
        yield from ((turn, FilteredError(reason)) for turn, reason in conversation.left_out)

    def _filter(self, columns: dict[str, Any]) -> None:
        for name, values in self._where.items():
            if name not in columns:
                # A shared log has rows of many kinds, and only some have what a path leads to.
                kind = FilteredError if is_path(name) else UnusableRowError
                raise kind(f"the row has no column {name}, which `where` names")
            if _plain(columns[name]) not in values and not _is_number_among(columns[name], values):
                raise FilteredError(f"{name} is {str(columns[name])[:40]!r}")

    def _group(self, columns: dict[str, Any]) -> str | None:
        if not self._dataset.group_by:
            return None
        name = column_name(self._dataset.group_by)
        if name not in columns:
            raise UnusableRowError(f"the row has no column {name}, which `group_by` names")
        value = "" if columns[name] is None else str(columns[name])
        return (re.sub(r"_\d+$", "", value) if self._dataset.numbered_pieces else value) or None

    def _turns(self, conversation: Conversation, count: int) -> list[int]:
        main = count if self._dataset.turn == "last" else 1
        if count == 1 or not self._dataset.later_turns:
            return [main]
        # Rollouts of one problem begin alike, so the draw goes by their ends too.
        salt = digest(self._dataset.seed, *conversation.messages[:1], *conversation.messages[-1:], count)
        others = sorted({*range(1, count + 1)} - {main}, key=lambda turn: digest(salt, turn))
        return sorted([main, *others[: self._dataset.later_turns]])

    def _admit(self, prompt: Prompt, place: Place) -> Prepared:
        answer = prompt.answer if self._dataset.imports_answers else None
        try:
            parts = [prompt.messages, prompt.tools, answer and answer.message, prompt.template_args]
            written = _ENCODER.encode(parts)
            written.encode()
        except UnicodeEncodeError:
            raise UnusableRowError(
                "the text is not UTF-8; save it as that, or set `encoding`, such as cp1252"
            ) from None
        except (TypeError, ValueError):
            raise UnusableRowError("a tool or a call holds a value that JSON can't") from None
        check_kept_whole(written)
        key = prompt.id + answer.id if answer else prompt.id
        if first := self._first_places.get(key):
            raise DuplicateError(f"the same prompt {'and answer ' if answer else ''}as {first}")
        prepared = self._prepare(prompt)
        self._first_places[key] = place
        self.tally.prompts += 1
        return prepared


def holds_ignored_answers(dataset: DatasetSettings, source: Source) -> bool:
    """Tells whether the recipe says nothing of answers, though the source's first rows have some."""
    if dataset.answers or dataset.teaches_on_text:
        return False
    top = {"answers": "import", "limit": min(dataset.limit or _ROWS_WITH_ANSWERS, _ROWS_WITH_ANSWERS), "shuffle": False}
    try:
        items = list(PromptReader(dataset.model_copy(update=top | {"where": {}}), source, lambda prompt: None))
    except DataError:  # It lies in a part that this dataset doesn't read.
        return False
    return any(isinstance(item, Kept) for item in items)


def _true_reason(error: UnusableRowError, row: Any) -> UnusableRowError:
    """A logger's mark breaks the JSON or the list that it stands in, and is then the cause."""
    try:
        if error.kind == "unusable":
            check_kept_whole(str(row))
    except FilteredError as marked:
        return marked
    return error


def _is_number_among(value: Any, wanted: set[str]) -> bool:
    """A number in a file has lost how it was written, so 3.10 and 007 find it by their value."""
    return type(value) in (int, float) and any(re.fullmatch(r"-?\d+(\.\d+)?", w) and float(w) == value for w in wanted)


def _plain(value: Any) -> str:
    """pandas writes 4 as 4.0 once a column has a blank."""
    return re.sub(r"(?<=\d)\.0$", "", str(value).strip().casefold())
