import json

import pytest


@pytest.fixture
def ask(command, prefect_url):
    """Runs a command on a recipe's file, with each of `keys` set, and gives its JSON."""

    def ask(name, recipe_file, *arguments, keys=()):
        settings = [word for key in keys for word in ("--set", key)]
        code, output, errors = command(name, recipe_file, *arguments, *settings, "--json")
        assert code == 0, errors
        return json.loads(output)

    return ask
