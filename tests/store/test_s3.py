"""What differs on a real S3 server."""

import gc
import os
import socket
import socketserver
import threading
from urllib.parse import urlsplit

import pytest

from draftmill.errors import StoreError
from draftmill.store import Store
from draftmill.store.files import PART_BYTES, Files, s3_filesystem
from tests.support.s3 import use_environment


def test_a_large_file_goes_in_parts_and_is_copied_within_the_server(bucket):
    files, data = Store(bucket).files, os.urandom(2 * PART_BYTES + 5)
    files.write("a", data)
    files.copy("a", "b/c")
    assert (s3_filesystem().info(f"{bucket}/a")["ETag"].strip('"')[-2:], files.read("b/c")) == ("-3", data)


def test_of_two_writers_one_wins(bucket):
    files = Store(bucket).files
    assert ([files.create("record", data) for data in (b"a", b"b")], files.read("record")) == ([True, False], b"a")


def test_an_upload_that_ends_after_its_headers_leaves_the_file_as_it_was(bucket, s3_server, monkeypatch):
    files, passed_on = Store(bucket).files, threading.Event()
    files.write("a", b"whole")

    class HeadersOnly(socketserver.StreamRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", urlsplit(s3_server["AWS_ENDPOINT_URL"]).port)) as upstream:
                upstream.sendall(b"".join(iter(self.rfile.readline, b"\r\n")) + b"\r\n")
                upstream.shutdown(socket.SHUT_WR)
                while upstream.recv(1 << 16):
                    pass
            passed_on.set()
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")  # Which is not retried.

    with socketserver.TCPServer(("127.0.0.1", 0), HeadersOnly) as proxy:
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        use_environment(monkeypatch, s3_server | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_address[1]}"})
        with pytest.raises(StoreError):
            Store(bucket).files.write("a", b"newer")
    assert (passed_on.is_set(), files.read("a")) == (True, b"whole")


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


@pytest.mark.parametrize("size", [0, 3_000_000])
def test_a_large_read_is_writable_and_outlives_the_download(bucket, size):
    files = Files(bucket)
    files.write("file", b"a" * size)
    view = files.read_large("file")
    gc.collect()
    others = [b"b" * size for _ in range(4)]
    assert (view.readonly, bytes(view), len(others)) == (False, b"a" * size, 4)
    assert files.read_large("missing") is None
