"""Reading the files of vLLM's connector, which come after the reply, and may not come at all."""

import fcntl
import time

import numpy as np
import pytest
import safetensors.torch
import torch

from draftmill.engines import ExtractionRequest
from draftmill.engines.vllm.spool import VllmSpool
from draftmill.errors import EngineError
from tests.test_supervisor import wait_for

REQUEST = ExtractionRequest("sample", np.arange(10, 17), prompt_length=4)
STATES = torch.randn(6, 3, 8).bfloat16()
WHOLE = safetensors.torch.save({"token_ids": torch.arange(10, 16), "hidden_states": STATES})


@pytest.fixture
def spool(tmp_path, monkeypatch):
    monkeypatch.setattr("draftmill.engines.server.spool.POLL_SECONDS", 0)
    spool = VllmSpool(tmp_path, [1, 2])
    yield spool
    spool.close()


def started(spool, *, is_wanted=True):
    """Gives a request's id, its file, and the lock that the server holds until it has written that."""
    request_id = spool.new_request_id(is_wanted=is_wanted)
    file = spool.folder / f"generate-tokens-{request_id}-0123abcd.safetensors"
    lock = file.with_name(file.name + ".lock").open("w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    return request_id, file, lock


def test_a_file_is_read_only_once_its_lock_is_free(spool):
    request_id, file, lock = started(spool)
    assert not spool.has_answer(request_id)
    file.write_bytes(WHOLE[:100])
    assert not spool.has_answer(request_id)
    file.write_bytes(WHOLE)
    lock.close()
    assert spool.has_answer(request_id)

    spool.final_norm = lambda states: 2 * states
    sample = spool.take(request_id, REQUEST, 8)
    assert torch.equal(sample.aux, STATES[:, :2].flatten(1))
    assert torch.equal(sample.final, 2 * STATES[3:, 2])
    assert list(spool.folder.iterdir()) == []


def test_a_free_lock_without_a_file_is_waited_for_and_then_a_failed_write(spool, monkeypatch):
    request_id, _, lock = started(spool)
    lock.close()
    assert not spool.has_answer(request_id)
    monkeypatch.setattr("draftmill.engines.server.spool.SILENCE_SECONDS", 0)
    assert spool.has_answer(request_id)
    with pytest.raises(EngineError, match="sample sample: vLLM wrote no file"):
        spool.take(request_id, REQUEST, 8)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WHOLE[:-8], "could not capture sample"),
        (safetensors.torch.save({"token_ids": torch.arange(6), "hidden_states": STATES}), "of other tokens"),
        (safetensors.torch.save({"token_ids": torch.arange(10, 16), "hidden_states": STATES[:5]}), "have the shapes"),
        (safetensors.torch.save({"states": STATES}), "not as vLLM's connector writes it"),
    ],
    ids=["cut short", "other tokens", "a row short", "other names"],
)
def test_a_wrong_file_is_an_error(spool, content, message):
    request_id, file, lock = started(spool)
    file.write_bytes(content)
    lock.close()
    with pytest.raises(EngineError, match=message):
        spool.take(request_id, REQUEST, 8)


def test_only_our_own_unwanted_states_are_swept_away(spool):
    other_run = VllmSpool(spool.folder, [1, 2])
    requests = [started(spool), started(other_run), started(spool, is_wanted=False), started(spool)]
    spool.discard(requests[-1][0])
    time.sleep(0.01)
    for _, file, lock in requests:
        file.write_bytes(WHOLE)
        lock.close()
    wait_for(lambda: set(spool.folder.glob("*.safetensors")) == {file for _, file, _ in requests[:2]})
    other_run.close()
