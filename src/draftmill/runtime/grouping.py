"""Cutting a sequence into groups of bounded size."""

from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")


def group_within(items: Iterable[Item], budget: int, size: Callable[[Item], int]) -> list[list[Item]]:
    """Consecutive groups whose sizes add up to at most `budget`. A larger item gets a group of its own."""
    groups: list[list[Item]] = []
    room = 0
    for item in items:
        needed = size(item)
        if not groups or needed > room:
            groups.append([])
            room = budget
        groups[-1].append(item)
        room -= needed
    return groups
