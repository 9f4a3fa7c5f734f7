"""The real command, in its own process."""

import json
import re
import shlex
import signal
import socket
import subprocess
import time
from pathlib import Path

import polars as pl
import psutil
import pytest

from draftmill.flows.build import build_drafter
from tests.support.forked import ForkedRun
from tests.support.project import write_times


def finish(process):
    output, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors
    return output, errors


def wait_until(condition, process):
    deadline = time.monotonic() + 240
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.005)


def committed(store, stage):
    """The write time of each shard that has a commit record."""
    shards = {}
    for record in store.glob(f"{stage}/**/.commits/*.json"):
        file = record.parent.parent / json.loads(record.read_text())["file"]
        shards[file] = file.stat().st_mtime_ns
    return shards


def test_json_is_alone_on_standard_output_and_the_summary_says_where_the_drafter_is(project, prefect_url, command):
    env = {"PREFECT_API_URL": prefect_url}
    output, errors = finish(project.start("--json", "--set", "training.epochs=1", env=env))
    result = json.loads(output)

    assert {"stage": "generate", "dataset": "sums", "cached": False, "rows": 24}.items() <= result["stages"][1].items()
    assert {"config.json", "model.safetensors", "README.md"} <= {f.name for f in Path(result["drafter"]).iterdir()}
    assert list(result["acceptance"]) == ["eagle3", "ngram"]
    for each in result["evaluation"].values():
        low, high = each["tau_interval"]
        assert f"<b>{each['tau']:.2f} ({low:.2f}-{high:.2f})</b>" in Path(result["report"]).read_text()
    assert (result["recommended"], result["recommendation"]["speed_up"]) == (None, None)
    assert "generate sums: 24/24 samples, " in errors

    _, summary, _ = command("run", project.recipe_file, "--set", "training.epochs=1")
    assert f"Drafter: {result['drafter']}\n" in summary
    labels = re.findall(r"^(\w+):", summary, re.MULTILINE)
    assert labels == ["Built", "Quality", "Checked", "Advice", "Drafter", "Serve", "Next", "Report"]
    assert len(summary.splitlines()) <= 20
    assert "times the speed" not in summary
    assert all(text in summary for text in ("The store had it all", "draftmill bench", result["next_step"]))
    printed = summary.partition("Serve:")[2].partition("Next:")[0]
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {printed}"], text=True).splitlines()
    assert words == shlex.split(result["recommendation"]["command"])


@pytest.mark.operations
def test_sigkill_in_generation_extraction_and_training_redoes_nothing_and_changes_nothing(project, prefect_url):
    project.write_prompts("sums", 120)
    overrides = ["generation.temperature=0.8", "training.checkpoint_minutes=0", "training.batch_tokens=300"]
    overrides += ["evaluation={live_samples: 1, sweep_samples: 2}"]
    arguments = ["--json", *(word for override in overrides for word in ("--set", override))]

    finished = {}
    for stage, folder, pattern in [
        ("generate", "generate/sums", "*/.commits/*.json"),
        ("extract", "extract/sums", "*/.commits/*.json"),
        ("train", "train", "*/checkpoint-00000001*.pt"),
    ]:
        process = ForkedRun(project, *arguments, prefect_url=prefect_url)
        enough = 1 if stage == "train" else 3
        wait_until(lambda: len(list((project.store / folder).glob(pattern))) >= enough, process)  # noqa: B023
        process.kill()
        process.communicate()
        assert not list((project.store / folder).glob("*/manifest.json")), f"{stage} finished before the kill"
        if stage != "train":
            finished |= committed(project.store, folder)

    output, errors = finish(ForkedRun(project, *arguments, prefect_url=prefect_url))
    assert len(finished) >= 6
    assert finished.items() <= write_times(project.store).items()
    assert "Resuming training after step" in errors

    resumed = json.loads(output)
    clean = build_drafter(project.recipe(*overrides, f"store={project.folder / 'clean'}"))
    for ours, theirs in zip(resumed["stages"], clean.stages, strict=True):
        checksums = [
            [shard["checksum"] for shard in json.loads(Path(uri, "manifest.json").read_text())["shards"]]
            for uri in (ours["uri"], theirs.uri)
        ]
        # Equal weights can pickle to other bytes, so the export stands for training.
        assert checksums[0] == checksums[1] or ours["stage"] == "train", ours["stage"]
    assert pl.read_parquet(f"{resumed['stages'][1]['uri']}/*.parquet")["sample_id"].n_unique() == 120


@pytest.mark.operations
def test_ctrl_c_ends_the_run_and_its_embedded_server(project):
    project.write_prompts("sums", 5000)
    # A shell's background job starts with SIGINT ignored.
    process = project.start(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
    wait_until(lambda: any(project.store.glob("generate/sums/*/*.parquet")), process)
    children = psutil.Process(process.pid).children(recursive=True)
    assert any("uvicorn" in child.cmdline() for child in children)

    process.send_signal(signal.SIGINT)
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 130
    assert "the same command resumes" in errors
    assert "Traceback" not in errors
    assert not list(project.store.glob("generate/sums/*/manifest.json"))
    assert not psutil.wait_procs(children, timeout=30)[1]


def test_a_prefect_server_that_is_down_gets_one_line(project):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        process = ForkedRun(project, prefect_url=f"http://127.0.0.1:{closed.getsockname()[1]}/api")
        _, errors = process.communicate(timeout=120)
    assert process.returncode == 1
    assert errors.splitlines()[-1].startswith("draftmill: can't reach the Prefect server")
    assert "Traceback" not in errors
