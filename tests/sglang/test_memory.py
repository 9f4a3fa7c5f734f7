"""Our choice of memory settings against SGLang's own arithmetic, for both kinds of card."""

import json
import subprocess
from pathlib import Path

import pytest

from draftmill.engines.server.memory import TYPICAL_TOKENS
from draftmill.engines.sglang.memory import reserved_bytes
from tests.engines.test_sglang_memory import fit
from tests.sglang.support import PYTHON
from tests.support.gpus import H200, RTX_PRO_6000

pytestmark = pytest.mark.sglang

LOADED_GIB, BEFORE_LOADING_GIB, TOKEN_BYTES = 72, 1.5, 61 * (512 + 64) * 2


def cache_tokens(card, fraction):
    """As `kv_cache_configurator.py` does: what is free after loading, less the slack."""
    free_before = card[1] / 1024 - BEFORE_LOADING_GIB
    return (free_before - LOADED_GIB - free_before * (1 - fraction)) * 2**30 / TOKEN_BYTES


def test_the_weights_and_the_cache_fit_beside_what_sglang_reserves():
    rtx, h200, small_card = fit(RTX_PRO_6000), fit(H200), 59 * 1024  # Below 60 GiB, its reserve has no floor.
    cases = [{"mebibytes": card[1], "sees": sees} for card in (RTX_PRO_6000, H200) for sees in (True, False)]
    cases.append({"mebibytes": small_card, "sees": False, "chunk": 2048, "requests": rtx.concurrency})
    oracle = [PYTHON, Path(__file__).with_name("memory_oracle.py")]
    output = subprocess.check_output(oracle, input=json.dumps(cases), text=True).splitlines()[-1]
    rtx_default, rtx_for_text, _, h200_for_text, with_our_flags = json.loads(output)

    assert cache_tokens(RTX_PRO_6000, rtx_default) < 0  # Left to itself, it would not start.
    total = RTX_PRO_6000[1] << 20
    assert 1 - reserved_bytes(total, 8, 8192, 512, has_floor=True) / total == pytest.approx(rtx_for_text, abs=1e-3)
    assert h200.fraction == h200_for_text
    assert (1 - rtx.fraction) * RTX_PRO_6000[1] > (1 - with_our_flags) * small_card
    for card, chosen in ((RTX_PRO_6000, rtx), (H200, h200)):
        assert cache_tokens(card, chosen.fraction) >= chosen.cache_tokens >= chosen.concurrency * TYPICAL_TOKENS
