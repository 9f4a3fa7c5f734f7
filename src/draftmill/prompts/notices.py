"""What a user should be told of a source that is read otherwise than they may expect."""

from draftmill.prompts.sources.files import Source
from draftmill.runtime.excerpts import shortened

IGNORED_ANSWERS = (
    "the source holds answers, which are ignored: the target writes its own. "
    "Set `answers: import` to train on them, or `answers: generate` to silence this"
)


def describe_passed_over(source: Source) -> str | None:
    names = source.passed_over
    if not names:
        return None
    return (
        f"{len(names):,} file(s) of the folder are not read: {shortened(', '.join(names), 300)}. A .txt file beside "
        "other data is taken for notes, and an unknown suffix is skipped. Choose the files with `files`, as in '**/*'"
    )


def describe_open_questions(rows: int) -> str:
    return (
        f"{rows:,} conversation(s) end in a question that has no answer yet, but only their first turn is a prompt. "
        "Set `turn: last` to take the whole conversation, or `turn: first` to silence this"
    )
