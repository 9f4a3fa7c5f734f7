import shlex

from draftmill.flows.result import summarise
from draftmill.stages.export import export
from draftmill.tasks.results import Job, StageResult
from tests.support.training import trained


def command(job, path, uri):
    exported = StageResult(stage="export", dataset=None, cached=True, uri=uri, rows=1, path=path)
    return shlex.split(summarise(job, [exported]).serve_command)


def test_the_serve_command_names_a_folder_and_keeps_the_launch_flags(project):
    job = Job(project.recipe("engine={kind: sglang, launch: {tp: 8, args: --page-size 64}}"), "export")
    stages = project.stages("training.epochs=1")
    path = export(stages.store, stages.target, trained(stages)).path
    local = command(job, path, "/my store; x/export/ab12")
    assert local[local.index("--speculative-draft-model-path") + 1] == "/my store; x/export/ab12"
    assert local[-4:] == ["--tp-size", "8", "--page-size", "64"]

    remote = command(job, path, "s3://bucket/export/ab12")
    assert remote[:6] == ["aws", "s3", "sync", "s3://bucket/export/ab12", "./drafter-ab12", "&&"]
    assert remote[remote.index("--speculative-draft-model-path") + 1] == "./drafter-ab12"
