"""Telling a few-shot row's worked examples from its question, so that the split goes by the question."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import TypeVar

import xxhash

from draftmill.prompts.formats.fields import folded

ROWS_AHEAD = 1024
CHARACTERS_AHEAD = 32_000_000
FEWEST_QUESTIONS = 4

Item = TypeVar("Item")


class Shots:
    """User turns are shots if several different questions come right after them, each as the end of a row.

    Sharing a history is not enough. A log of requests has one conversation's first turns in all of its rows, and those
    must stay on one side; but there the same turn always comes next.
    """

    def __init__(self) -> None:
        self._after_history: dict[int, set[int]] = defaultdict(set)
        self._after_turn: dict[int, set[int]] = defaultdict(set)  # For shots that are drawn anew for each row.

    def reading_ahead(self, rows: Iterable[Item], questions: Callable[[Item], Sequence[str]]) -> Iterator[Item]:
        """Yields the rows in order. One that has several user turns waits until those after it have been seen."""
        waiting: deque[tuple[Item, Sequence[str]]] = deque()
        characters = 0
        for row in rows:
            turns = questions(row)
            waiting.append((row, turns))
            characters += sum(map(len, turns))
            if turns[1:]:
                self._learn([_key(turn) for turn in turns])
            while waiting and (len(waiting[0][1]) < 2 or len(waiting) > ROWS_AHEAD or characters > CHARACTERS_AHEAD):
                first, turns = waiting.popleft()
                characters -= sum(map(len, turns))
                yield first
        yield from (row for row, _ in waiting)

    def question_of(self, turns: Sequence[str]) -> str | None:
        """Gives the first of these user turns that is no shot, or None if they have no shots."""
        keys = [_key(turn) for turn in turns[:-1]] if self._after_turn else []
        histories = enumerate(_histories(keys), start=1)
        shots = max((count for count, key in histories if _is_shot(self._after_history, key)), default=0)
        while shots < len(keys) and _is_shot(self._after_turn, keys[shots]):
            shots += 1
        return turns[shots] if shots else None

    def _learn(self, keys: list[int]) -> None:
        *history, question = keys
        for questions in (self._after_history[_histories(history)[-1]], self._after_turn[history[-1]]):
            if len(questions) < FEWEST_QUESTIONS:
                questions.add(question)


def _is_shot(questions_after: dict[int, set[int]], key: int) -> bool:
    return len(questions_after.get(key, ())) >= FEWEST_QUESTIONS


def _key(turn: str) -> int:
    return xxhash.xxh3_64_intdigest(folded(turn).encode(errors="backslashreplace"))


def _histories(keys: list[int]) -> list[int]:
    """Gives a key for the first turn, one for the first two, and so on."""
    return list(accumulate(keys, lambda history, key: hash((history, key))))
