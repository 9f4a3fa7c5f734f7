"""Writes format-1.tar.xz and fingerprints.json. Run it only in a checkout of 6a9b74f, with this folder added:

python -m tests.released.write_store
"""

import json
import os
import shutil
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import yaml
from transformers import LlamaConfig

from draftmill.flows.build import build_drafter
from draftmill.flows.server import prefect_api
from draftmill.progress import watching
from tests.released.cases import ARCHIVE, FINISHED, KILLED, KILLED_AT_STEP, fingerprints
from tests.support.models import TINY, save_tiny_model
from tests.support.project import Project
from tests.support.training import contents, trained


class KilledError(Exception):
    pass


def kill(meter):
    if meter.label == "train" and meter.done == KILLED_AT_STEP and not meter.closed:
        raise KilledError


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def write_project(folder):
    small = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    save_tiny_model(folder / "model", LlamaConfig(**TINY | small))
    project = Project(folder, "./model")
    project.write_prompts("sums", 8)
    project.write_prompts("stories", 6)
    recipe = yaml.safe_load(project.recipe_file.read_text())
    recipe["extraction"]["shard_mb"] = 0.04
    recipe["training"] |= {"draft_vocab_size": 64, "validation": 0.2}
    project.recipe_file.write_text(yaml.safe_dump(recipe))
    return project


def main():
    with tempfile.TemporaryDirectory() as temporary, prefect_api():
        os.chdir(folder := Path(temporary))
        project = write_project(folder)
        expected = {name: build_drafter(project.recipe(*keys)).acceptance for name, keys in FINISHED.items()}
        with watching(kill), suppress(KilledError):
            trained(project.stages(*KILLED))
        unbroken = contents(trained(project.stages(*KILLED, "store=unbroken")))
        (folder / "expected.json").write_text(json.dumps({"acceptance": expected, "history": unbroken["history"]}))
        for unwanted in ("unbroken", "store/tensorboard", "store/report"):  # The last two name this machine.
            shutil.rmtree(folder / unwanted)
        ARCHIVE.with_name("fingerprints.json").write_text(
            json.dumps(fingerprints(project.recipe_file), indent=1) + "\n"
        )
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            archive.add(folder, ".", filter=anonymous)


if __name__ == "__main__":
    main()
