"""Writes format-2.tar.xz. Run it only in a checkout of 59d0126, with this file copied over the one there:

python -m tests.released.write_store

That commit's own version of this file wrote format-1.tar.xz and fingerprints.json.
"""

import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import yaml
from transformers import LlamaConfig

from draftmill.cli import main as command
from draftmill.flows.build import build_drafter
from draftmill.flows.server import prefect_api
from tests.support.models import TINY, save_tiny_model
from tests.support.project import Project

ARCHIVE = Path(__file__).with_name("format-2.tar.xz")
RUNS = {"int4": ["extraction.codec=int4", "drafters=[eagle3]"], "bf16": []}


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def write_project(folder):
    small = {"hidden_size": 64, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    save_tiny_model(folder / "model", LlamaConfig(**TINY | small))
    project = Project(folder, "./model")
    project.write_prompts("sums", 6)
    project.write_prompts("stories", 4)
    recipe = yaml.safe_load(project.recipe_file.read_text())
    recipe["drafters"] = ["eagle3", "dspark", "ngram"]
    recipe["generation"]["max_new_tokens"] = 8
    recipe["training"] = {"held_out": 0.2, "validation": 0.2}
    project.recipe_file.write_text(yaml.safe_dump(recipe))
    return project


def main():
    with tempfile.TemporaryDirectory() as temporary, prefect_api():
        os.chdir(folder := Path(temporary))
        project = write_project(folder)
        expected = {name: build_drafter(project.recipe(*keys)).acceptance for name, keys in RUNS.items()}
        assert command(["pin", str(project.recipe_file), "latest:dspark"]) == 0
        (folder / "expected.json").write_text(json.dumps({"acceptance": expected}))
        for unwanted in ("store/tensorboard", "store/report"):  # They name this machine.
            shutil.rmtree(folder / unwanted)
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            archive.add(folder, ".", filter=anonymous)


if __name__ == "__main__":
    main()
