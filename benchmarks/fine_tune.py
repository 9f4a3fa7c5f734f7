"""Trains a LoRA, checks draftmill's answers and states against peft's, and builds a drafter from the LoRA's logs.

The LoRA learns to answer in capitals, from the base model's own answers. Its drafter is set beside the base model's.

The LoRA trains for 20 steps. Its logged answers have up to 48 tokens, and are imported as text.
"""

import argparse
import gzip
import json
import random
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import draftmill
from draftmill.samples.dataset import DatasetChain
from draftmill.store.states import read_states

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES_IN_A_STEP = 4
CHECKED_SAMPLES = 16


def recipe_for(folder: Path, name: str, model: str | Path, dataset: dict[str, Any]) -> Any:
    return draftmill.load_recipe(
        {
            "name": name,
            "store": folder / "store",
            "target": {"model": model},
            "datasets": [{"name": name, **dataset}],
            "drafters": "eagle3",
            "generation": {"max_new_tokens": 48},
            "validation": {"max_quarantined": 0.5},
            "training": {"held_out": 0.2, "epochs": 4},
            "evaluation": {"live_samples": 0, "sweep_samples": 0},
        }
    )


def data_of(recipe: Any, result: Any) -> DatasetChain:
    store = draftmill.Store(recipe.store)
    return DatasetChain(recipe.name, [store.open(stage.path) for stage in result.stages if stage.dataset])


def train_lora(data: DatasetChain, tokenizer: Any, steps: int) -> Any:
    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), config)
    optimizer = torch.optim.AdamW((each for each in model.parameters() if each.requires_grad), lr=2e-3)
    samples = [sample for sample in data.samples() if sample.split_key >= 0.2]
    draw = random.Random(0)
    for _ in range(steps):
        for sample in draw.sample(samples, SAMPLES_IN_A_STEP):
            answer = tokenizer.encode(tokenizer.decode(sample.output_ids, skip_special_tokens=True).upper())[:48]
            ids = torch.tensor([[*sample.prompt_ids.tolist(), *answer]])
            logits = model(ids[:, :-1], logits_to_keep=len(answer)).logits[0]
            torch.nn.functional.cross_entropy(logits, torch.tensor(answer)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


@torch.no_grad()
def compare_with_peft(data: DatasetChain, model: Any) -> dict[str, float]:
    header, samples = read_states(data.states, data.states.shards()[0])
    same = 0
    errors = []
    for sample in samples[:CHECKED_SAMPLES]:
        output = model(sample.token_ids[None, :-1].long(), output_hidden_states=True)
        greedy = output.logits[0, sample.prompt_length - 1 :].argmax(-1)
        same += greedy.tolist() == sample.token_ids[sample.prompt_length :].tolist()
        aux = torch.cat([output.hidden_states[layer][0] for layer in header.layers], -1)
        errors.append(float(((sample.aux.float() - aux).norm(dim=-1) / aux.norm(dim=-1)).max()))
    return {"samples": len(errors), "same_answers": same, "largest_state_error": max(errors)}


def write_logs(data: DatasetChain, tokenizer: Any, file: Path) -> None:
    with gzip.open(file, "wt") as log:
        for sample in data.samples():
            message = {"role": "assistant", "content": tokenizer.decode(sample.output_ids, skip_special_tokens=True)}
            response = {"choices": [{"message": message, "finish_reason": sample.finish_reason}]}
            request = {"messages": sample.prompt.messages, "temperature": 0}
            print(json.dumps({"request": request, "response": response}), file=log)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--limit", type=int, default=128)
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    prompts = {"source": arguments.prompts, "limit": arguments.limit, "answers": "generate"}
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    # In fp32, so that rounding the merged weights can't hide a wrong merge, or pass for one.
    base = folder / "base"
    AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).save_pretrained(base)
    tokenizer.save_pretrained(base)
    base_recipe = recipe_for(folder, "base", base, prompts)
    of_base = draftmill.run(base_recipe)
    if not (folder / "adapter").exists():
        trained = train_lora(data_of(base_recipe, of_base), tokenizer, arguments.steps)
        trained.peft_config["default"].base_model_name_or_path = str(base)
        trained.save_pretrained(folder / "adapter")
    lora = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder / "adapter")

    serving = recipe_for(folder, "serving", folder / "adapter", prompts)
    served = data_of(serving, draftmill.run(serving, "extract"))
    print("Against peft's unmerged model:", compare_with_peft(served, lora))
    write_logs(served, tokenizer, folder / "log.jsonl.gz")

    recipe = recipe_for(folder, "logs", folder / "adapter", {"source": folder / "log.jsonl.gz", "answers": "import"})
    results = {"base": draftmill.evaluate(recipe, of_base.drafter), "own": draftmill.run(recipe)}
    ids = [Path(stage.path).name for result in results.values() for stage in result.stages if stage.stage == "train"]
    compared = draftmill.compare(recipe, ids)
    print("τ on the LoRA's answers:", {name: round(result.acceptance["eagle3"], 3) for name, result in results.items()})
    print(f"On {compared['shared_samples']} held-out prompts, its own leads by", compared["drafters"][1]["difference"])


if __name__ == "__main__":
    main()
