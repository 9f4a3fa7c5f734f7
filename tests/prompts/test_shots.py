"""Few-shot rows split by the question that they ask, and conversations still keep to one side."""

import random

from tests.support.reading import read_rows_of
from tests.support.shapes import assistant, user

QUESTIONS = [f"What is {n} squared?" for n in range(60)]


def asking(*texts):
    return [turn for text in texts for turn in (user(text), assistant("So."))][:-1]


def split_keys(rows, **keys):
    return [prompt.split_key for prompt in read_rows_of(rows, **keys).prompts]


def test_a_question_has_the_side_that_it_has_with_no_shots():
    draw, pool = random.Random(0), [f"Example {n}" for n in range(4)]
    plain = split_keys(QUESTIONS)
    assert len(set(plain)) == len(QUESTIONS)
    assert split_keys([asking("One", "Two", question) for question in QUESTIONS], turn="last") == plain
    assert split_keys([asking(*draw.sample(pool, 3), question) for question in QUESTIONS], turn="last") == plain
    assert split_keys([{"history": [["One", "So."]], "query": question} for question in QUESTIONS]) == plain
    assert split_keys([[user("A demonstration"), user(question)] for question in QUESTIONS]) == plain


def test_the_requests_of_one_conversation_keep_to_one_side():
    conversations = [
        ["One", question, *(f"{word} {question}" for word in "abcde"), "Go on", question * 2] for question in QUESTIONS
    ]
    for start in (0, 1):  # After a shot, and with none.
        rows = [asking(*turns[start:end]) for turns in conversations for end in range(2, len(turns) + 1)]
        assert split_keys(rows, turn="last") == [key for key in split_keys(QUESTIONS) for _ in range(8)]


def test_group_by_wins_and_rows_keep_their_order():
    rows = [{"messages": asking("One", question), "set": "a"} if n % 2 else {} for n, question in enumerate(QUESTIONS)]
    assert len(set(split_keys(rows, turn="last", group_by="set"))) == 1
    assert read_rows_of(rows, turn="last").texts == QUESTIONS[1::2]
