"""The advice for a server that dies at its start. A script stands in for it, and prints SGLang's words."""

import shlex

import pytest

from draftmill.engines.sglang.launcher import LaunchedSGLang
from draftmill.errors import EngineError
from draftmill.recipe import LaunchSettings
from tests.support.models import target_of

SMALL_POOL = "KV pool holds 5000 tokens. Lower --context-length, raise --mem-fraction-static, or free memory"


@pytest.mark.parametrize(
    ("last_line", "advice"),
    [
        ("IndexError: index 1 is out of bounds", r"ready\. \S+\.log ends:"),
        ("torch.OutOfMemoryError: CUDA out of memory", "lower --mem-fraction-static"),
        ("RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.", "fraction is too small"),
        ("RuntimeError: Raise --mem-fraction-static, lower the model context length", "fraction is too small"),
        ("ValueError: Raise --mem-fraction-static above 0.912 (minimum viable", "raise it well above 0.912"),
    ],
)
def test_the_advice_follows_the_error_and_not_the_warning_of_a_small_pool(tiny_model, tmp_path, last_line, advice):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\necho {shlex.quote(SMALL_POOL)}\necho {shlex.quote(last_line)}\nexit 1\n")
    python.chmod(0o755)
    server = LaunchedSGLang(target_of(tiny_model), LaunchSettings(python=str(python)), [], tmp_path)
    try:
        with pytest.raises(EngineError, match=advice):
            server.ensure_running()
    finally:
        server.stop()
