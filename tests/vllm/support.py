import shlex
from pathlib import Path

import pytest

from tests.support.servers import running

PYTHON = str(Path(__file__).parent / "rig" / "python")
LAYERS = [2, 4, 5]


def running_server(model, flags, log, env=None):
    return running([PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", str(model), *flags], log, env)


def flags_of(command):
    """Leaves out what only a launched server has, and the drafter's folder, since it is served from a verified copy."""
    words = shlex.split(command)[3:] if isinstance(command, str) else command
    words = [word for word in words if word not in ("--per-request-spec-decode-metrics", "summary")]
    return [", ".join(part for part in word.split(", ") if not part.startswith('"model"')) for word in words]


def assert_serves(served, least_samples=10, least_tau=1.5):
    print(served)
    assert served["server"] == "vLLM"
    assert served["identical_outputs"] == served["samples"] >= least_samples
    assert served["tau"] > least_tau
    assert served["tau"] == pytest.approx(served["offline_tau"], rel=0.02)
