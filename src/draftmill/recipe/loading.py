"""Reading a YAML file and its `--set` overrides into a checked recipe."""

import difflib
import json
import os
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from draftmill.errors import RecipeError, first_line
from draftmill.recipe.base import as_list
from draftmill.recipe.datasets import CATALOG, HUB_SCHEME, DatasetSettings
from draftmill.recipe.drafters import DrafterSettings
from draftmill.recipe.schema import LaunchSettings, Origin, Recipe
from draftmill.recipe.training import TrainingSettings
from draftmill.recipe.yaml_text import TooManyValuesError, parse_yaml
from draftmill.runtime.hashing import digest

MAX_RECIPE_BYTES = 1_000_000
STORE_VARIABLE = "DRAFTMILL_STORE"
# owner/name, where the name doesn't end like a file's. Names such as ShareGPT_V4.3 do hold dots.
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.[a-z]{2})(?<!\.[a-z]{3})(?<!\.json)(?<!\.jsonl)(?<!\.parquet)")


def apply_override(fields: dict[str, Any], override: str) -> None:
    """A list's entry goes by its name or its index: `datasets.math.limit=32`, `datasets.0.limit=32`."""
    key, equals, text = override.partition("=")
    key = key.strip()
    parts = key.split(".")
    if not equals or not all(parts):
        raise RecipeError(f"{key}: an override has the form KEY=VALUE, as in training.epochs=2")
    try:
        value = parse_yaml(text, allows_repeats=True)
    except TooManyValuesError as error:
        raise RecipeError(f"{key}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise RecipeError(f"{key}: the value is not valid YAML; put quotes around text") from None

    section: Any = fields
    while True:
        slot, parts = _slot(section, parts, key)
        if not parts:
            section[slot] = value
            return
        inner = section.get(slot) if isinstance(section, dict) else section[slot]
        # A copy, because a YAML alias may share this section with another.
        section[slot] = {} if inner is None else inner.copy() if isinstance(inner, dict | list) else inner
        section = section[slot]


def _slot(section: object, parts: list[str], key: str) -> tuple[Any, list[str]]:
    """The key or index that `parts` starts with, and the parts that are left."""
    if isinstance(section, dict):
        return parts[0], parts[1:]
    if not isinstance(section, list):
        raise RecipeError(f"{key}: {parts[0]} is not inside a mapping")
    names = [str(entry.get("name")) if isinstance(entry, dict) else None for entry in section]
    for length in range(len(parts), 0, -1):  # A name may hold dots.
        name = ".".join(parts[:length])
        if name in names:
            return names.index(name), parts[length:]
    if parts[0] in map(str, range(len(section))):
        return int(parts[0]), parts[1:]
    raise RecipeError(f"{key}: the list has no entry {parts[0]}")


def load_recipe(
    name_or_path: str | Path | Mapping[str, Any],
    overrides: Sequence[str] = (),
    *,
    store_may_default_to_here: bool = True,
) -> Recipe:
    """Paths in the file start from its folder. Those in overrides, and the default store, start from here.

    A mapping has the keys that a file would, and its paths start from here too.
    """
    if isinstance(name_or_path, Mapping):
        return _finish(_plain_copy(name_or_path), "recipe", None, overrides, store_may_default_to_here)
    path = _find(str(name_or_path))
    try:
        with path.open("rb") as file:
            data = file.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise RecipeError(f"{path}: not readable as YAML: {first_line(error)}") from None
    fields = _parse_yaml(data, str(path))
    _anchor_paths(fields, path.absolute().parent)
    # A bundled recipe's folder differs from one install to the next.
    place = f"bundled://{path.stem}" if path.parent == _bundled_folder() else str(path.resolve())
    return _finish(fields, path.stem, place, overrides, store_may_default_to_here)


def _plain_copy(fields: Mapping[str, Any]) -> dict[str, Any]:
    try:
        text = json.dumps(fields, default=lambda value: dict(value) if isinstance(value, Mapping) else os.fspath(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise RecipeError(
            f"a recipe holds only text, numbers, paths, lists and mappings: {first_line(error)}"
        ) from None
    return dict(json.loads(text))


def recipe_from_text(
    text: bytes, url: str | None = None, overrides: Sequence[str] = (), *, store_may_default_to_here: bool = True
) -> Recipe:
    """Reads YAML that was fetched from `url`, or else pasted."""
    name = Path(url).stem if url else "recipe"
    return _finish(_parse_yaml(text, name), name, url, overrides, store_may_default_to_here)


def _finish(
    fields: dict[str, Any], name: str, file: str | None, overrides: Sequence[str], store_may_default_to_here: bool
) -> Recipe:
    keys = digest(yaml.safe_dump({key: value for key, value in fields.items() if key != "store"}))
    datasets = fields.get("datasets")
    if isinstance(datasets, list):  # So that an override finds a bare name.
        fields["datasets"] = [{"name": entry} if isinstance(entry, str) else entry for entry in datasets]
    for override in overrides:
        if override.lstrip().startswith("drafters."):
            listed = as_list(fields.get("drafters") or Recipe.model_fields["drafters"].default)
            fields["drafters"] = [{"name": entry} if isinstance(entry, str) else entry for entry in listed]
        apply_override(fields, override)
    origin = Origin(file, keys, is_named=fields.get("name") is not None)
    if not origin.is_named:
        fields["name"] = re.sub(r"[^\w.-]|^\W", "_", name)[:64]
    if fields.get("store") is None:
        shared = os.environ.get(STORE_VARIABLE)
        if not shared and not store_may_default_to_here:
            raise RecipeError(f"store: give one in the recipe or the parameters, or set {STORE_VARIABLE} on the worker")
        fields["store"] = shared or Recipe.model_fields["store"].default
    _anchor_paths(fields, Path.cwd())
    return parse_recipe(fields, origin)


def load_dataset_settings(source_or_name: str, overrides: Sequence[str] = ()) -> DatasetSettings:
    """One dataset with no recipe around it: a source, or a name from the catalog."""
    in_catalog = source_or_name in CATALOG and not Path(source_or_name).exists()
    dataset = {"name": source_or_name} if in_catalog else {"name": "prompts", "source": source_or_name}
    for override in overrides:
        apply_override(dataset, override)
    fields = {"target": {"model": "unused"}, "datasets": [dataset]}
    _anchor_paths(fields, Path.cwd())
    try:
        return parse_recipe(fields).datasets[0]
    except RecipeError as error:
        raise RecipeError(str(error).removeprefix(f"datasets.{dataset['name']}.")) from None


def launch_with(recipe: Recipe, overrides: Sequence[str]) -> LaunchSettings:
    """Gives the recipe's launch of the engine that serves its drafters, with these of its keys changed."""
    own = recipe.launch_to_serve
    launch = own.model_dump(exclude_unset=True)
    for override in overrides:
        apply_override(launch, override)
    fields = recipe.model_dump(include={"target", "datasets"}, exclude_unset=True)
    changed = parse_recipe(fields | {"engine": {"kind": "sglang", "launch": launch}}).engine.launch
    assert changed
    changed.secrets.update(own.secrets | changed.secrets)
    return changed


def parse_recipe(fields: Mapping[str, Any], origin: Origin | None = None) -> Recipe:
    try:
        # A section whose keys are all commented out reads as null.
        given = {key: value for key, value in fields.items() if value is not None}
        return Recipe.model_validate(given, context={"origin": origin})
    except ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling is the cause.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise RecipeError(_describe(problem, fields)) from None


def _bundled_folder() -> Path:
    return Path(str(resources.files("draftmill.recipes")))


def _find(name_or_path: str) -> Path:
    path = Path(name_or_path).expanduser()
    bundled = {file.stem: file for file in _bundled_folder().glob("*.yaml")}
    if path.exists() and not path.is_dir():
        return path
    if name_or_path in bundled:
        return bundled[name_or_path]
    raise RecipeError(f"{name_or_path}: no such recipe file; the bundled recipes are {', '.join(sorted(bundled))}")


def _parse_yaml(data: bytes, path: str) -> dict[str, Any]:
    try:
        if len(data) > MAX_RECIPE_BYTES:
            raise RecipeError(f"{path}: a recipe has at most {MAX_RECIPE_BYTES:,} bytes")
        fields = parse_yaml(data)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise RecipeError(f"{path}{line}: {error.problem}") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise RecipeError(f"{path}: not readable as YAML: {first_line(error)}") from None
    if not isinstance(fields, dict):
        raise RecipeError(f"{path}: a recipe is a YAML mapping with at least `target` and `datasets`")
    return fields


def _anchor_paths(fields: dict[str, Any], folder: Path) -> None:
    def anchor(section: object, key: str, may_be_hub_id: bool = False) -> None:
        if not isinstance(section, dict) or not isinstance(value := section.get(key), str) or not value:
            return
        try:
            path = folder / Path(value).expanduser()
            if "://" not in value and (not may_be_hub_id or value.startswith((".", "~")) or path.is_dir()):
                section[key] = str(path)
        except (OSError, RuntimeError) as error:
            raise RecipeError(f"{key}: not usable as a path: {first_line(error)}") from None

    anchor(fields, "store")
    anchor(fields.get("extraction"), "buffer")
    for section in (fields, *(entry for entry in as_list(fields.get("drafters")) if isinstance(entry, dict))):
        anchor(section.get("training"), "cache")
        anchor(section.get("training"), "init", may_be_hub_id=True)
    anchor(fields.get("target"), "model", may_be_hub_id=True)
    anchor(fields.get("target"), "base_model", may_be_hub_id=True)
    anchor(fields.get("target"), "chat_template")
    engine = fields.get("engine")
    if isinstance(engine, dict):
        anchor(engine, "spool")
    for launcher in (engine, fields.get("export")):
        # A bare name is looked up on the PATH.
        launch = launcher.get("launch") if isinstance(launcher, dict) else None
        if isinstance(launch, dict) and "/" in str(launch.get("python")):
            anchor(launch, "python")
        if isinstance(launch, dict) and launch.get("drafter") not in ("none", "auto"):
            anchor(launch, "drafter", may_be_hub_id=True)
    datasets = fields.get("datasets")
    if isinstance(datasets, list):
        for dataset in datasets:
            if isinstance(dataset, dict) and "source" in dataset:
                dataset["source"] = _anchored_source(dataset["source"], folder)
    training = fields.get("training")
    if isinstance(training, dict) and "exclude" in training:
        training["exclude"] = [_anchored_source(source, folder) for source in as_list(training["exclude"])]


def _anchored_source(source: Any, folder: Path) -> Any:
    if not isinstance(source, str) or not source or "://" in source:
        return source
    try:
        if _HUB_ID.fullmatch(source) and not (folder / source).parent.exists():
            return HUB_SCHEME + source
        return str(folder / Path(source).expanduser())
    except (OSError, RuntimeError) as error:
        raise RecipeError(f"source: not usable as a path: {first_line(error)}") from None


def _describe(problem: ErrorDetails, fields: Mapping[str, Any]) -> str:
    location = problem["loc"]
    parts = [str(part) for part in location]
    if location[0] == "datasets" and len(location) > 2 and location[2] != "name":
        entry = fields["datasets"][location[1]]
        parts[1] = str(entry if isinstance(entry, str) else entry.get("name", location[1]))
    key = ".".join(parts)
    match problem["type"]:
        case "extra_forbidden":
            known = _keys_at(location[:-1])
            close = difflib.get_close_matches(parts[-1], known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(known)}"
            return f"{key}: unknown key; {hint}"
        case "missing" if parts[-1] == "source":
            return f"{key}: this key is required, unless the name is one of {', '.join(CATALOG)}"
        case "missing":
            return f"{key}: this key is required"
        case "model_type":
            return f"{key}: expected a mapping, with keys from {', '.join(_keys_at(location))}"
        case "tuple_type":
            return f"{key}: expected a list"
    message = problem["msg"].removeprefix("Value error, ")
    # Text is not echoed: it could be a URL with a password in it.
    given = f", not {problem['input']}" if type(problem["input"]) in (int, float) else ""
    return f"{key}: {message[0].lower()}{message[1:]}{given}"


def _keys_at(location: Sequence[str | int]) -> list[str]:
    if location and location[0] == "drafters":  # An entry is located by its name.
        return list((TrainingSettings if location[2:] else DrafterSettings).model_fields)
    model: type[BaseModel] = Recipe
    for part in location:
        if isinstance(part, str):
            annotation = model.model_fields[part].annotation
            candidates = (annotation, *get_args(annotation))
            model = next(kind for kind in candidates if isinstance(kind, type) and issubclass(kind, BaseModel))
    return list(model.model_fields)
