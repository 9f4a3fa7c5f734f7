"""Writes reference/recipes.md from the recipe's schema. `make docs` runs it, and a test holds the page to it."""

import json
import typing
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from draftmill.recipe import ExtractionSettings, GenerationSettings, Recipe, TrainingSettings
from draftmill.recipe.datasets import DatasetSettings
from draftmill.recipe.drafters import DrafterSettings
from draftmill.target import Shape, defaults

PAGE = Path(__file__).parent / "reference" / "recipes.md"

_OPENING = f"""# Recipes

<!-- `make docs` writes this page from the schema in src/draftmill/recipe. -->

A recipe is a YAML file of at most 1 MB, and 200,000 values once its aliases are expanded. Only `target` and `datasets`
are required, and an unknown or repeated key is an error. Relative paths in the file start from the file's folder. Those
in `--set`, and the default store, start from the working folder. A *large* target has a hidden size of
{defaults.LARGE_HIDDEN_SIZE:,} or more.
"""
_NOTES = {
    "target": "See [Models](models.md).",
    "datasets": "This is a list. See [Prompts](prompts.md), and [Bringing your own answers](../guides/answers.md).",
    "drafters": """An entry is a name, or a mapping that gives a trained drafter settings of its own:

```yaml
drafters: [eagle3, {name: deep, family: eagle3, layers: [8, 18, 28], training: {epochs: 8}}, ngram]
```

All drafters share the answers, and one extraction of every layer that any of them reads. Adding one that needs a
new layer extracts again, and the others stay cached if the same samples pass validation.""",
    "engine": "See [SGLang](sglang.md) and [vLLM](vllm.md).",
    "extraction": "See [Hidden states](hidden-states.md).",
    "validation": "See [Integrity](integrity.md).",
    "training": "See [Training](training.md), [EAGLE-3](eagle3.md) and [Block drafters](block-drafters.md).",
    "budget": "See [Spending a budget](../guides/budget.md).",
    "ngram": "Each list is [swept](ngram.md#what-it-measures).",
    "export": "See [Serving](serving.md#the-export).",
    "evaluation": "See [Serving](serving.md), and [the serving gate](sglang.md#the-serving-gate).",
}
_MOST_NEEDED = (
    *("target.model", "datasets.name", "datasets.source", "datasets.limit", "datasets.answers", "store", "drafters"),
    *("engine.kind", "engine.launch.tp", "generation.max_new_tokens", "generation.temperature", "extraction.codec"),
)

_BY_SIZE: dict[str, Callable[[Shape], Any]] = {
    "generation.max_new_tokens": lambda shape: defaults.max_new_tokens(GenerationSettings(), shape),
    "extraction.shard_mb": lambda shape: defaults.shard_bytes(ExtractionSettings(), shape) // 10**6,
    "training.held_out": lambda shape: defaults.held_out(TrainingSettings(), shape),
}
_BY_CASE = {
    "evaluation.draft_length": "The drafter's own",
    "extraction.codec": "By the target",
    "engine.batch_size": "By the device",
    "engine.batch_tokens": "By the device",
    "engine.concurrency": "By the cache",
}
"""Writing any one value for these would change some runs, so none is shown as the default."""
_BY_DATA = {
    *("epochs", "learning_rate", "batch_tokens", "accumulation", "loss", "train_head", "long_context"),
    *("fp8", "sampled_unroll"),
    *(
        "state_loss",
        "state_noise",
        "weight_decay",
        "draft_vocab_size",
        "attention_width",
        "depth",
        "kv_heads",
        "anchors",
    ),
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_SMALL_AND_LARGE = [Shape(32, hidden, hidden, 16, 8, 64, 100_000, 8192, 1e-5, _ROPE) for hidden in (512, 8192)]


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for each in typing.get_args(annotation):
        yield from _parts(each)


def _section_in(field: FieldInfo) -> type[BaseModel] | None:
    if typing.get_origin(field.annotation) is tuple:
        return None
    return next((p for p in _parts(field.annotation) if isinstance(p, type) and issubclass(p, BaseModel)), None)


def _shown(value: Any) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:,g}" if value < 1e6 else f"{value:,}"
    return f"`{json.dumps(value).replace(chr(34), '')}`" if value not in (None, (), {}) else ""


def _default(key: str, field: FieldInfo) -> str:
    if key.removeprefix("training.") in _BY_DATA:
        return "[By the data](training.md#the-defaults)"
    if key in _BY_CASE:
        return _BY_CASE[key]
    if key in _BY_SIZE:
        small, large = (_shown(_BY_SIZE[key](shape)) for shape in _SMALL_AND_LARGE)
        return small if small == large else f"{small}, or {large} for a large target"
    return (
        "Required" if field.is_required() else "" if field.default_factory or key == "name" else _shown(field.default)
    )


def _rows(model: type[BaseModel], path: str = "") -> Iterator[tuple[str, str]]:
    """Yields each key's whole path, with the cells that follow it."""
    for name, field in model.model_fields.items():
        key = path + name
        if model is Recipe and (name == "datasets" or _section_in(field)):
            continue
        if key != "export.launch" and (section := _section_in(field)):
            yield from _rows(section, f"{key}.")
            continue
        assert field.description, f"{key} has no docstring"
        choices = [f"`{part}`" for part in _parts(field.annotation) if isinstance(part, str)]
        one_of = f" One of {', '.join(choices)}." if choices else ""
        yield key, f"{_default(key, field)} | {' '.join(field.description.split())}{one_of}"


def _table(rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *(f"| `{key}` | {rest} |" for key, rest in rows)])


def render() -> str:
    lists = {"datasets": DatasetSettings, "drafters": DrafterSettings}
    sections = {name: lists.get(name) or _section_in(field) for name, field in Recipe.model_fields.items()}
    rows = {name: dict(_rows(section, f"{name}.")) for name, section in sections.items() if section}
    top = dict(_rows(Recipe))
    every = top | {key: rest for each in rows.values() for key, rest in each.items()}
    first = [(key.replace("datasets.", "datasets[]."), every[key]) for key in dict.fromkeys([*_MOST_NEEDED, *top])]
    pages = [_OPENING, f"## The keys that most runs need\n\n{_table(first)}\n"]
    for name, of_section in rows.items():
        note = f"{_NOTES[name]}\n\n" if name in _NOTES else ""
        prefix = f"{name}." if name in lists else ""
        others = [(key.removeprefix(prefix), rest) for key, rest in of_section.items() if key not in _MOST_NEEDED]
        pages.append(f"## {name}\n\n{note}{_table(others)}\n")
    return "\n".join(pages)


if __name__ == "__main__":
    PAGE.write_text(render())
