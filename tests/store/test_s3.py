"""What differs on a real S3 server."""

import os

import pytest

from draftmill.store import Store
from draftmill.store.files import PART_BYTES, s3_filesystem
from tests.support.s3 import use_environment


def test_a_large_file_goes_in_parts_and_is_copied_within_the_server(bucket):
    files, data = Store(bucket).files, os.urandom(2 * PART_BYTES + 5)
    files.write("a", data)
    files.copy("a", "b/c")
    assert (s3_filesystem().info(f"{bucket}/a")["ETag"].strip('"')[-2:], files.read("b/c")) == ("-3", data)


def test_of_two_writers_one_wins(bucket):
    files = Store(bucket).files
    assert ([files.create("record", data) for data in (b"a", b"b")], files.read("record")) == ([True, False], b"a")


@pytest.mark.parametrize(
    ("keys", "name", "cause"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrongsecret"}, "tests", "signature"),
        ({"AWS_ACCESS_KEY_ID": "nobody"}, "tests", "does not exist"),
        ({"AWS_ACCESS_KEY_ID": "user"}, "gone", "bucket does not exist"),
    ],
)
def test_a_wrong_key_or_bucket_gets_one_line_before_any_work(
    project, command, s3_server, monkeypatch, keys, name, cause
):
    use_environment(monkeypatch, s3_server | keys)
    code, _, errors = command("run", project.recipe_file, "--set", f"store=s3://{name}/a")
    line = errors.splitlines()[-1]
    assert (code, line.startswith(f"draftmill: store: can't write to s3://{name}/a: "), cause in line) == (
        2,
        True,
        True,
    ), line
    assert "Traceback" not in errors
    assert not any(secret in errors for secret in ("wrongsecret", "dummysecret"))
