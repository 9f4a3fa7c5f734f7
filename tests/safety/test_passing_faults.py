"""A fault that may pass ends no run, and one that lasts is named before the work."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
from botocore.exceptions import ClientError
from s3fs.errors import translate_boto_error

from draftmill.errors import RecipeError, StoreError, StoreUnreachableError
from draftmill.flows.build import build_drafter
from draftmill.planning.preflight import check_recipe
from draftmill.store import Spec, Store
from draftmill.training import launch
from draftmill.training import shard_cache as shared_reads
from draftmill.training.rank import PATIENCE
from tests.support.gpus import H200, pretend_gpus

pytestmark = pytest.mark.slow


def answering(status, code):
    def answer(*_, **__):
        reply = {"Error": {"Code": code, "Message": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
        raise translate_boto_error(ClientError(reply, "PutObject"))

    return answer


@pytest.mark.parametrize(
    ("status", "code", "may_pass"),
    [
        *((status, str(status), True) for status in (429, 502, 504)),
        (409, "ConditionalRequestConflict", True),
        (400, "ExpiredToken", True),
        (403, "AccessDenied", False),
        (501, "NotImplemented", False),
    ],
)
def test_s3s_answers_are_judged_by_their_status(bucket, monkeypatch, status, code, may_pass):
    files = Store(bucket).files
    monkeypatch.setattr(files._fs, "pipe_file", answering(status, code))
    with pytest.raises(StoreError) as raised:
        files.create("record", b"data")
    assert isinstance(raised.value, StoreUnreachableError) == may_pass


@pytest.mark.parametrize("conditional_write", [answering(501, "NotImplemented"), lambda *_, **__: None])
def test_a_server_without_conditional_writes_is_refused_at_once(bucket, monkeypatch, conditional_write):
    store = Store(bucket)
    store.check_writable()
    real = store.files._fs.pipe_file
    monkeypatch.setattr(
        store.files._fs, "pipe_file", lambda *a, mode, **k: (conditional_write if mode == "create" else real)(*a, **k)
    )
    with pytest.raises(StoreError, match="If-None-Match"):
        store.check_writable()
    assert store.files.sizes("") == {}


def test_a_large_read_from_s3_takes_little_more_than_its_size(bucket, monkeypatch):
    monkeypatch.setattr("draftmill.store.files.PART_BYTES", 1 << 19)
    files, data = Store(bucket).files, np.random.default_rng(0).bytes(60 << 20)
    files._fs.pipe_file(files._full("large"), data)
    tracemalloc.start()
    read = files.read_large("large")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (read == data, read.readonly, peak < 1.5 * len(data)) == (True, False, True)


def test_the_ranks_of_a_host_read_a_shard_once(tmp_path, monkeypatch):
    writer = Store(str(tmp_path)).writer(Spec(stage="train", stage_version=1, settings={}))
    shard = writer.commit("checkpoint", "", b"weights", suffix=".pt", rows=0)
    monkeypatch.setattr(shared_reads, "rank_and_ranks", lambda: (0, 8))
    first = shared_reads.read_shared(writer.files, writer.path, shard)
    writer.discard(shard)
    second = shared_reads.read_shared(writer.files, writer.path, shard)
    shared_reads.delete_shared()
    first[0] = 0
    assert (bytes(second), list(shared_reads.cache_folder("shared").glob("*.shard"))) == (b"weights", [])


def test_the_rendezvous_waits_as_long_as_the_ranks_do(monkeypatch):
    stores, real = [], launch.distributed.TCPStore
    monkeypatch.setattr(launch.distributed, "TCPStore", lambda *a, **k: stores.append(real(*a, **k)))
    with launch._rendezvous("127.0.0.1"):
        assert stores.pop().timeout == PATIENCE


@pytest.mark.usefixtures("prefect_url")
def test_a_download_that_fails_with_an_http_error_is_tried_again(project, hub, tiny_model, monkeypatch, caplog):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(project.folder / "hub-cache"))
    monkeypatch.setattr("draftmill.tasks.stages.RETRY_SECONDS", (0,) * 5)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    shutil.copytree(tiny_model, hub.folder / "owner/model")
    recipe = project.recipe("target.model=owner/model", "datasets.sums.limit=2", "datasets.stories.limit=2")
    build_drafter(recipe, "tokenize")
    hub.failing_downloads = [502] * 8
    assert build_drafter(recipe, "generate").stages[-1].rows == 2
    assert "is tried again" in caplog.text


def test_training_never_falls_back_on_the_cpu_unasked(project, monkeypatch, tmp_path, tiny_model):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    wide = shutil.copytree(tiny_model, tmp_path / "wide")
    config = json.loads((wide / "config.json").read_text())
    (wide / "config.json").write_text(json.dumps(config | {"hidden_size": 7168}))
    monkeypatch.setattr("draftmill.target.weights.check_tensor_names", lambda _: None)
    with pytest.raises(RecipeError, match="would take weeks"):
        check_recipe(project.recipe(f"target.model={wide}"))

    pretend_gpus(monkeypatch, tmp_path, H200, 8)
    with pytest.raises(RecipeError, match="sees none of this host's GPUs"):
        check_recipe(project.recipe())
    check_recipe(project.recipe(), "validate")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    check_recipe(project.recipe())


def test_a_broken_pipe_in_a_run_is_a_failure(project, command, monkeypatch):
    def cut(*_):
        raise BrokenPipeError(32, "Broken pipe")

    monkeypatch.setattr("draftmill.api.run", cut)
    code, _, errors = command("run", project.recipe_file)
    assert (code, "Broken pipe" in errors) == (1, True)
