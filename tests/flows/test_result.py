import shlex

from draftmill.flows.result import summarise
from draftmill.tasks.job import Job, StageResult


def command(job, uri):
    exported = StageResult(stage="export", dataset=None, cached=True, uri=uri, rows=1, path="export/ab12")
    return shlex.split(summarise(job, [exported]).serve_command)


def test_the_serve_command_names_a_folder_and_keeps_the_launch_flags(project):
    job = Job(project.recipe("engine={kind: sglang, launch: {tp: 8, args: --page-size 64}}"), "export")
    local = command(job, "/my store; x/export/ab12")
    assert local[local.index("--speculative-draft-model-path") + 1] == "/my store; x/export/ab12"
    assert local[-4:] == ["--tp-size", "8", "--page-size", "64"]

    remote = command(job, "s3://bucket/export/ab12")
    assert remote[:6] == ["aws", "s3", "sync", "s3://bucket/export/ab12", "./drafter-ab12", "&&"]
    assert remote[remote.index("--speculative-draft-model-path") + 1] == "./drafter-ab12"
