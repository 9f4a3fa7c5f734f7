"""A fingerprint that moves makes every user's store run again from that stage."""

from draftmill.runtime.hashing import checksum
from draftmill.stages.export import export
from tests.support.models import SMOLLM
from tests.support.project import write_jsonl

COMMIT = "12fd25f77366fa6b3b4b768ec3050bf629380bac"


def test_they_stay_as_released(project):
    source = write_jsonl(project.folder / "sums.jsonl", ["Add 1 and 2.", "Add 3 and 4."])
    stages = project.stages(
        f"target.model={SMOLLM}",
        f"datasets=[{{name: sums, source: {source}}}]",
        "generation={max_new_tokens: 3}",
        "extraction={}",
        "training={epochs: 1, optimizer: adamw, initialisation: head, train_head: true, batch_tokens: 1024}",
        *(f"training.{key}=0" for key in ("state_loss", "state_noise", "weight_decay", "validation", "long_context")),
    )
    assert stages.target.revision == COMMIT, "the model has a new commit, so these need pinning again"
    trained = stages.train()
    artifacts = [stages.generate(), stages.extract(), stages.validate(), trained]
    paths = [
        artifact.path for artifact in [*artifacts, export(stages.store, stages.target, trained, stages.recipe.export)]
    ]
    assert paths == [
        "generate/sums/1b98f8e8d70930178243",
        "extract/sums/3dea96b89b61f434f7c3",
        "validate/sums/6717f158614bfb17eb49",
        "train/e31963fc171a28313527",
        "export/d119cdd74342c63fd6c3",
    ], " ".join(paths)


def test_so_does_the_checksum():
    assert checksum(b"") == "99aa06d3014798d86001c324468d497f"
