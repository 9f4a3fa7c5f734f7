"""Settings that give a good or a useless drafter, and ways to look at what a store holds."""

import shutil
from pathlib import Path

import safetensors.torch
import torch
import yaml

WEAK = "training.epochs=1", "training.learning_rate=1e-6", "training.initialisation=random"
QUICK = "evaluation={live_samples: 0, sweep_samples: 0}", "drafters=eagle3"


def id_in(result):
    return next(stage["path"] for stage in result["stages"] if stage["stage"] == "train").removeprefix("train/")


def latest_id(ask, recipe_file, keys=()):
    return next((row["id"] for row in ask("runs", recipe_file, keys=keys) if row["latest"]), None)


def weights_in(folder):
    return Path(folder, "model.safetensors").read_bytes()


def other_recipe(project, folder="other", file="recipe.yaml", **changes):
    """Writes another recipe for the same store, with the same prompts."""
    fields = yaml.safe_load(project.recipe_file.read_text()) | {"store": str(project.store)}
    for dataset in fields["datasets"]:
        dataset["source"] = str(project.folder / dataset["source"])
    (path := project.folder / folder / file).parent.mkdir(exist_ok=True)
    path.write_text(yaml.safe_dump(fields | changes))
    return path


def fine_tuned(model, folder, scale=0.3):
    """Copies the model, with other weights in its MLPs."""
    shutil.copytree(model, folder)
    weights, generator = safetensors.torch.load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        if "mlp" in name:
            weight += (scale * weight.std() * torch.randn(weight.shape, generator=generator)).to(weight.dtype)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
