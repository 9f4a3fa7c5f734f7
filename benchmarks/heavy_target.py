"""The heavy target: a Llama whose MLPs are padded, so that it gives the same outputs at a larger model's cost."""

import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from draftmill.target import Target
from draftmill.target.files import fetch

PADDING = 6
"""SmolLM2-1.7B then has 7.75 billion weights."""


def save_heavy(target: Target, folder: Path) -> None:
    """Repeats `gate_proj` and `up_proj`, and fills `down_proj` with zeros."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(_file_of(target, name), folder / name)
    config = json.loads((folder / "config.json").read_text())
    width = config["intermediate_size"]
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": PADDING * width}))
    weights = load_file(_file_of(target, "model.safetensors"))
    for name, weight in weights.items():
        if name.endswith(("gate_proj.weight", "up_proj.weight")):
            weights[name] = weight.repeat(PADDING, 1)
        elif name.endswith("down_proj.weight"):
            weights[name] = F.pad(weight, (0, (PADDING - 1) * width))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _file_of(target: Target, name: str) -> Path:
    file = fetch(target.model, target.hub_revision, name)
    if file is None:
        raise SystemExit(f"{target.model} has no {name}")
    return file
