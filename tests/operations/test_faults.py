"""Kills at random moments, an outage of S3 in mid-write, and two identical runs at once."""

import os
import random
import select
import socket
import socketserver
import threading
import time
from collections import Counter
from contextlib import suppress

import pytest
from transformers import LlamaConfig

from draftmill.flows.build import build_drafter
from draftmill.runtime.hashing import checksum
from draftmill.store import Store
from draftmill.store.states import read_states
from draftmill.store.tables import read_rows
from tests.operations.faulty_run import run
from tests.support.forked import fork
from tests.support.models import TINY, save_tiny_model
from tests.support.project import write_jsonl

pytestmark = pytest.mark.operations

KILLS, CUT_AFTER = 20, 8 << 20
OVERRIDES = [
    "generation.temperature=0.8",
    "generation.shard_rows=4",
    "training.epochs=3",
    "training.checkpoint_minutes=0",
]


class OutageProxy(socketserver.ThreadingTCPServer):
    """Passes bytes to the real S3 server. Once armed, it cuts a shard's upload halfway, and stays down for a while."""

    daemon_threads = True

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream_port, self.armed, self.down_until = upstream_port, False, 0
        self.large_cuts = {"upload": 0, "download": 0}
        """How many more transfers it cuts in mid-body, once their connection has carried `CUT_AFTER` bytes."""
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, carried = self.server, Counter()
        with socket.create_connection(("127.0.0.1", proxy.upstream_port)) as upstream, suppress(OSError):
            while time.monotonic() > proxy.down_until:
                for source in select.select([self.request, upstream], [], [], 0.1)[0]:
                    if not (data := source.recv(1 << 16)) or time.monotonic() < proxy.down_until:
                        return
                    if proxy.armed and source is self.request and b"PK\x03\x04" in data:  # The start of a .pt file.
                        proxy.armed, proxy.down_until = False, time.monotonic() + 25
                        upstream.sendall(data[: len(data) // 2])
                        return
                    way = "upload" if source is self.request else "download"
                    carried[way] += len(data)
                    if carried[way] > CUT_AFTER and proxy.large_cuts[way] > 0:
                        proxy.large_cuts[way] -= 1
                        return
                    (upstream if source is self.request else self.request).sendall(data)


def contents(result, location):
    store = Store(location)
    artifacts = [store.open(stage.path) for stage in result.stages]
    found = []
    for artifact in artifacts:
        stage = artifact.manifest.spec.stage
        if stage == "generate":
            found.append([(row["sample_id"], row["output_ids"].tolist()) for row in read_rows(artifact)])
        elif stage == "extract":
            found.append(
                [
                    (s.sample_id, s.token_ids.tolist())
                    for each in artifact.shards()
                    for s in read_states(artifact, each)[1]
                ]
            )
        found.append(artifact.manifest.rows)
        visible = {file for file in store.files.sizes(artifact.path) if file.endswith((".pt", ".parquet"))}
        assert visible <= {shard.file for shard in artifact.shards()}
    return found


def assert_no_partial_shard(location, checked):
    """A shard's name holds its checksum."""
    files = Store(location).files
    for path in files.sizes("").keys() - checked:
        if path.endswith((".pt", ".parquet")) and (data := files.read(path)) is not None:
            assert checksum(data)[:12] in path
        checked.add(path)


def test_they_end_with_the_samples_of_a_clean_run(project, bucket, s3_server, prefect_url):
    project.write_prompts("sums", 240)
    clean = build_drafter(project.recipe(*OVERRIDES))

    proxy = OutageProxy(int(s3_server["AWS_ENDPOINT_URL"].rpartition(":")[2]))
    env = {
        **os.environ,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_address[1]}",
        "PREFECT_API_URL": prefect_url,
    }
    recipe, draw, checked = project.recipe(*OVERRIDES, f"store={bucket}"), random.Random(0), set()

    def start(until, kill_in=None):
        return fork(run, recipe, until, env, kill_in)

    for stage in ["generate"] * 8 + ["extract"] * 6:
        process = start("evaluate", (f"{stage} sums", draw.randint(1, 12), draw.uniform(0, 0.05)))
        process.join(240)
        assert process.exitcode == -9
        assert_no_partial_shard(bucket, checked)

    proxy.armed = True
    twins = [start("extract"), start("extract")]
    for process in twins:
        process.join(400)
    assert ([process.exitcode for process in twins], proxy.armed) == ([0, 0], False)
    assert_no_partial_shard(bucket, checked)

    for label in ["validate sums"] * 2 + ["train"] * (KILLS - 16):
        process = start("evaluate", (label, draw.randint(1, 12), draw.uniform(0, 0.02)))
        process.join(240)
        assert process.exitcode == -9
        assert_no_partial_shard(bucket, checked)

    twins = [start("evaluate"), start("evaluate")]
    for process in twins:
        process.join(400)
    proxy.shutdown()
    faulty = build_drafter(recipe)
    assert ([process.exitcode for process in twins], {stage.cached for stage in faulty.stages}) == ([0, 0], {True})
    assert contents(faulty, bucket) == contents(clean, str(project.store))
    assert faulty.acceptance == pytest.approx(clean.acceptance, rel=0.05)


def test_transfers_of_over_50_mib_that_are_cut_in_mid_body_end_no_run(project, bucket, s3_server, prefect_url):
    save_tiny_model(project.folder / "wide", LlamaConfig(**TINY | {"hidden_size": 512, "num_hidden_layers": 4}))
    write_jsonl(project.folder / "sums.jsonl", [f"{n} {'~' * 400}" for n in range(48)])
    keys = f"target.model={project.folder / 'wide'}", f"store={bucket}", "extraction.shard_mb=100", "drafters=eagle3"
    small = "training={epochs: 1, cache_gb: 0, initialisation: head, batch_tokens: 2048, draft_vocab_size: 128}"
    recipe = project.recipe(*keys, small, "generation={max_new_tokens: 4}", "datasets.stories.limit=2")
    proxy = OutageProxy(int(s3_server["AWS_ENDPOINT_URL"].rpartition(":")[2]))
    env = {
        **os.environ,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_address[1]}",
        "PREFECT_API_URL": prefect_url,
    }
    for until, cuts in (("validate", {"upload": 2, "download": 2}), ("train", {"upload": 0, "download": 2})):
        proxy.large_cuts = cuts
        (process := fork(run, recipe, until, env, None)).join(400)
        assert (process.exitcode, proxy.large_cuts) == (0, {"upload": 0, "download": 0})
    proxy.shutdown()
    assert max(Store(bucket).files.sizes("extract").values()) > 50 << 20
    assert_no_partial_shard(bucket, set())
