import shlex
from dataclasses import replace

from draftmill.engines.registry import SGLANG
from draftmill.engines.serving import Speculation
from draftmill.evaluation.commands import serve_command
from draftmill.flows.result import summarise_run
from draftmill.planning.preflight import check_recipe
from draftmill.store.files import Files
from draftmill.tasks.stages import StageResult


def test_the_serve_command_names_a_folder_and_keeps_the_launch_flags(validated):
    store = validated.store.rename(validated.folder / "my store; x")
    engine = "engine={kind: sglang, launch: {tp: 8, args: --page-size 64}}"
    workspace = check_recipe(validated.recipe(engine, f"store={store}"), "export")
    exported = validated.stages("training.epochs=1", f"store={store}").export()
    local = shlex.split(summarise_run(workspace, [StageResult.of(exported, drafter="eagle3")]).serve_command)
    assert local[local.index("--speculative-draft-model-path") + 1] == str(store / exported.path)
    assert local[-6:] == ["--tp-size", "8", "--page-size", "64", "--max-running-requests", "256"]

    on_s3, folder = replace(exported, files=Files("s3://bucket")), f"./drafter-{exported.manifest.spec.fingerprint}"
    remote = shlex.split(serve_command(SGLANG, workspace.target, on_s3, Speculation("EAGLE3", "", 3), None))
    assert remote[:6] == ["aws", "s3", "sync", f"s3://bucket/{exported.path}", folder, "&&"]
    assert remote[remote.index("--speculative-draft-model-path") + 1] == folder
