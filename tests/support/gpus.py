"""An nvidia-smi that lists cards which this machine lacks."""

import os

RTX_PRO_6000 = ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 97_887, "12.0")
H200 = ("NVIDIA H200", 143_771, "9.0")


def pretend_gpus(monkeypatch, folder, card, count):
    name, mebibytes, capability = card
    rows = "\n".join(f"{n}, GPU-{n}abc, {name}, {mebibytes}, {mebibytes - 500}, {capability}" for n in range(count))
    (program := folder / "nvidia-smi").write_text(f"#!/bin/sh\necho '{rows}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
