import shlex

from draftmill.flows.result import summarise_run
from draftmill.planning.preflight import check_recipe
from draftmill.stages.export import export
from draftmill.tasks.results import StageResult
from tests.support.training import trained


def command(workspace, path, uri):
    exported = StageResult(stage="export", dataset=None, cached=True, uri=uri, rows=1, path=path, drafter="eagle3")
    return shlex.split(summarise_run(workspace, [exported]).serve_command)


def test_the_serve_command_names_a_folder_and_keeps_the_launch_flags(validated):
    workspace = check_recipe(validated.recipe("engine={kind: sglang, launch: {tp: 8, args: --page-size 64}}"), "export")
    stages = validated.stages("training.epochs=1")
    path = export(stages.store, stages.target, trained(stages)).path
    local = command(workspace, path, "/my store; x/export/ab12")
    assert local[local.index("--speculative-draft-model-path") + 1] == "/my store; x/export/ab12"
    assert local[-4:] == ["--tp-size", "8", "--page-size", "64"]

    remote = command(workspace, path, "s3://bucket/export/ab12")
    assert remote[:6] == ["aws", "s3", "sync", "s3://bucket/export/ab12", "./drafter-ab12", "&&"]
    assert remote[remote.index("--speculative-draft-model-path") + 1] == "./drafter-ab12"
