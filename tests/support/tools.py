"""Programs that are not Python packages."""

import os
import shutil
import socket

import pytest


def find_program(*names, install):
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    give_up = pytest.fail if os.environ.get("DRAFTMILL_TESTS_NEED_TOOLS") else pytest.skip
    return give_up(f"{names[0]} is not on the PATH; {install}")


def free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports
