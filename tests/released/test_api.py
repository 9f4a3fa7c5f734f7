"""Each function, class and method of commit 6a9b74f still imports, and takes its old arguments.

api.json has three calls for each: the fullest, the shortest, and one by keywords. A call is a count of positional
arguments and the names of the others.
"""

import inspect
import json
import pkgutil
from pathlib import Path

RELEASED = json.loads(Path(__file__).with_name("api.json").read_text())


def fault_of(name):
    try:
        found = pkgutil.resolve_name(name)
        for positional, keywords in RELEASED[name]:
            inspect.signature(found).bind(*range(positional), **dict.fromkeys(keywords))
    except (ImportError, AttributeError, TypeError) as error:
        return f"{name}: {error}"
    return None


def test_every_released_name_takes_its_released_calls():
    assert len(RELEASED) == 979
    assert [fault for name in RELEASED if (fault := fault_of(name))] == []
