"""Which of a folder's or a hub set's files hold the rows that are wanted."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import yaml
from fsspec.utils import glob_translate

from draftmill.errors import DataError, NothingToReadError
from draftmill.recipe import DatasetSettings
from draftmill.recipe.base import as_list
from draftmill.recipe.yaml_text import parse_yaml

CARD_FILE = "README.md"

_DATA_FILE = re.compile(
    r"(?!.*\.tar\.).*\.(jsonl?|ndjson|parquet|arrow|traj|csv|tsv|tab|txt|gz|gzip|bz2|xz|zstd?|zip)(\.\d+)?", re.I
)
_LOG_FILE = re.compile(r".*\.log([.-][\w.-]+)?", re.I)
_NOT_ROWS = re.compile(r"(readme|licen[cs]e|requirements|dataset_infos?|dataset_dict|state|config)\.(json|txt)", re.I)
_ABOUT_THE_SET = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.I)
# What `datasets` caches beside a saved set, and what SWE-agent writes beside its trajectories.
_ARROW_CACHE = re.compile(r"(.*/)?cache-[^/]*\.arrow")
_AGENT_RESULTS = re.compile(r"(.*/)?((all_)?preds|results)\.jsonl?")
_OTHER_SPLITS = "test|eval|valid|validation|val|dev"


def matching(names: Iterable[str], pattern: str) -> list[str]:
    expression = re.compile(glob_translate(pattern.removeprefix("./")))
    return [name for name in names if expression.match(name) and not _is_hidden(name)]


def parse_card(text: bytes) -> Mapping[str, Any]:
    """Gives the YAML at the top of a dataset card."""
    found = re.match(rb"\s*---\s*\n(.*?)\n---", text, re.DOTALL)
    try:
        card = parse_yaml(found[1], allows_repeats=True) if found else None
    except yaml.YAMLError:
        return {}
    return card if isinstance(card, dict) else {}


def choose_files(
    names: Sequence[str], card: Mapping[str, Any], dataset: DatasetSettings, default_split: str | None
) -> list[str]:
    if dataset.files:
        chosen = matching(names, dataset.files)
        wanted = f"files that match {dataset.files}"
    else:
        data = [name for name in names if _holds_rows(name) and not _ARROW_CACHE.fullmatch(name)]
        if any(name.endswith(".traj") for name in data):
            data = [name for name in data if not _AGENT_RESULTS.fullmatch(name)]
        data = [name for name in data if not name.lower().endswith(".txt")] or data  # Beside tables, those are notes.
        if all(map(_LOG_FILE.fullmatch, data)):  # Beside other data, a log is that of the job which made it.
            data = [name for name in names if _LOG_FILE.fullmatch(name) and not _is_hidden(name)]
        if configs := [config for config in as_list(card.get("configs")) if isinstance(config, dict)]:
            chosen = _of_config(names, data, _config(configs, dataset.config), dataset.split or "train")
        else:
            if dataset.config not in (None, "default"):
                data = [name for name in data if name.startswith(f"{dataset.config}/")] or _by_word(
                    data, dataset.config
                )
            chosen = _of_split(data, dataset.split or default_split)
        parts = [f"{key} {value}" for key, value in (("config", dataset.config), ("split", dataset.split)) if value]
        wanted = " of ".join(["JSON, Parquet, Arrow, CSV or text files", *parts])
    if not chosen:
        shown = ", ".join([name for name in names if not _is_hidden(name)][:8]) or "nothing"
        raise NothingToReadError(
            f"{dataset.source} has no {wanted}; it holds {shown}. Choose with `files`, `config` or `split`"
        )
    return sorted(set(chosen))


def find_passed_over(
    names: Sequence[str], chosen: Sequence[str], card: Mapping[str, Any], dataset: DatasetSettings
) -> list[str]:
    """Finds the files that a user may expect to be read: those that only their suffix keeps out."""
    if dataset.files or dataset.config or dataset.split or card:
        return []
    others = (name for name in sorted({*names} - {*chosen}) if not _is_hidden(name))
    known = _NOT_ROWS, _ABOUT_THE_SET, _ARROW_CACHE, _AGENT_RESULTS
    return [name for name in others if not any(each.fullmatch(PurePosixPath(name).name) for each in known)]


def _is_hidden(name: str) -> bool:
    return any(part.startswith((".", "__")) for part in name.split("/"))


def _holds_rows(name: str) -> bool:
    return (
        bool(_DATA_FILE.fullmatch(name)) and not _is_hidden(name) and not _NOT_ROWS.fullmatch(PurePosixPath(name).name)
    )


def _config(configs: list[dict[str, Any]], wanted: str | None) -> dict[str, Any]:
    by_name = {str(config.get("config_name")): config for config in configs}
    defaults = [name for name, config in by_name.items() if config.get("default") or name == "default"]
    name = wanted or next(iter(defaults or ([] if configs[1:] else by_name)), None)
    if name not in by_name:
        problem = f"has no config {wanted}" if wanted else "has no default config"
        raise DataError(f"the set {problem}; set `config` to one of {', '.join(by_name)[:300]}")
    return by_name[name]


def _of_config(names: Sequence[str], data: list[str], config: dict[str, Any], split: str) -> list[str]:
    folder = f"{str(config['data_dir']).rstrip('/')}/" if config.get("data_dir") else ""
    entries = config.get("data_files")
    if not entries:
        return _of_split([name for name in data if name.startswith(folder)], split)
    if isinstance(entries, dict) and "path" not in entries:
        entries = [{"split": name, "path": path} for name, path in entries.items()]
    patterns: dict[str, list[str]] = {}
    for entry in as_list(entries):
        entry = entry if isinstance(entry, dict) else {"path": entry}
        patterns.setdefault(str(entry.get("split", "train")), []).extend(map(str, as_list(entry.get("path"))))
    if split not in patterns:
        raise DataError(f"the set has no split {split}; set `split` to one of {', '.join(patterns)[:300]}")
    return [name for pattern in patterns[split] for name in matching(names, folder + pattern)]


def _of_split(names: list[str], split: str | None) -> list[str]:
    """As on the hub, files that name no split are all `train`."""
    if split is None:
        return names
    # train_sft is a split of its own.
    exact = [name for name in names if re.search(rf"(^|/){re.escape(split)}[-./]", name)]
    unnamed = split == "train" and not _by_word(names, _OTHER_SPLITS, escaped=True)
    return exact or _by_word(names, split) or (names if unnamed else [])


def _by_word(names: list[str], word: str, *, escaped: bool = False) -> list[str]:
    expression = re.compile(rf"(^|[-._/ ])({word if escaped else re.escape(word)})[-._/ \d]")
    return [name for name in names if expression.search(name)]
