import pytest

from draftmill.prompts.benchmarks import Benchmarks, read_benchmarks
from tests.support.project import write_jsonl

PROBLEM = "A farmer has 17 sheep and all but nine of them run away during a storm. How many sheep does the farmer have?"
RULES = "Solve the following problem step by step and put your final answer on the last line of your reply."
CHINESE = "一个农夫有十七只羊除了九只以外全都跑了还剩几只"
BENCHMARKS = Benchmarks([PROBLEM, "What is love?", CHINESE, *(f"{RULES} Add {n} and one." for n in range(9))])


@pytest.mark.parametrize(
    ("text", "overlaps"),
    [
        (PROBLEM, True),
        (f"Please help!\n{PROBLEM.upper().replace(' ', '  ')[:95]}", True),
        ("what is LOVE", True),
        (f"请问{CHINESE}", True),
        (f"{RULES} Add 3 and one.", True),
        ("What is love? Answer as a chemist would.", False),
        (f"{RULES} Name a prime.", False),
        ("A farmer has 17 sheep. Name them.", False),
    ],
)
def test_a_shared_problem_overlaps_and_shared_instructions_do_not(text, overlaps):
    assert BENCHMARKS.overlap(text) == overlaps


def test_a_benchmarks_question_counts_without_what_stands_beside_it(tmp_path):
    row = {"question": "What is love?", "choices": ["A verb", "A noun"], "passage": "A poem", "image": "a.png"}
    benchmarks = read_benchmarks([str(write_jsonl(tmp_path / "test.jsonl", [row]))])
    assert benchmarks.fingerprint == Benchmarks(["What is love?"]).fingerprint
