"""Reading `engine.launch.args`: the flags that draftmill sets itself, the secret values, and the number of GPUs."""

import math
import re
import shlex
from collections.abc import Sequence
from itertools import pairwise

_RESERVED = (
    *("--host", "--port", "--model-path", "--revision", "--tp-size", "--tensor-parallel-size", "--trust-remote-code"),
    *("--api-key", "--admin-api-key", "--enable-return-aux-hidden-states", "--return-aux-hidden-state-layer-ids"),
    *("--speculative-algorithm", "--speculative-draft-model-path", "--speculative-num-steps"),
    *("--speculative-eagle-topk", "--speculative-num-draft-tokens"),
    # These are vLLM's.
    *("--speculative-config", "--spec-method", "--spec-model", "--spec-tokens", "--kv-transfer-config"),
    *("--per-request-spec-decode-metrics", "--logprobs-mode", "--middleware", "--uds"),
)
_RESERVED_LETTERS = ("-tp", "-sc")
_MULTIPLYING_SIZES = (
    ("--data-parallel-size", "--dp-size", "--dp", "-dp"),
    ("--pipeline-parallel-size", "--pp-size", "--pp", "-pp"),
    ("--prefill-context-parallel-size", "-pcp"),
)
"""The other kinds of parallelism, such as data-parallel attention, divide the `tp` GPUs among them."""
_SECRET_NAME = re.compile(
    r"pass(w|$)|secret|credential|auth(?!or-)|header|(?<!per-)(?<!first-)token$|key(s|-b|-id)?$|keyfile-|-extra|-linker-c"
)
_SECRET_VALUE = re.compile(r"://[^/\s]*@|://\S*\?\S*=|\"[^\"]*(pass|secret|credential|auth|token|key)\w?\"\s*:", re.I)
VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
"""A whole value of this form stands for an environment variable, on the host that launches the server."""


def reserved_flag(args: Sequence[str]) -> str | None:
    """Finds a flag that draftmill sets. The engines take any start of a flag's name for the flag."""
    for flag in (re.split(r"[= .]", word)[0] for word in args if word.startswith("-")):
        name = flag.replace("_", "-")
        is_shortened = name.startswith("--") and any(reserved.startswith(name) for reserved in _RESERVED)
        if is_shortened or name in _RESERVED_LETTERS or "aux-hidden-state" in name:
            return flag
    return None


def hide_secrets(args: Sequence[str]) -> tuple[tuple[str, ...], dict[str, str]]:
    """Puts a variable in the place of each secret value. Gives the words, and each variable's value."""
    words: list[str] = []
    secrets: dict[str, str] = {}
    flag = "argument"
    for word in args:
        own: list[str] = []
        value = word
        if word.startswith("--"):
            flag, *values = re.split(r"[= ]", word, maxsplit=1)
            own = [flag]
            value = "".join(values)
        name = flag.lstrip("-").replace("_", "-").lower()
        is_secret = value and (_SECRET_NAME.search(name) or _SECRET_VALUE.search(value))
        if VARIABLE.fullmatch(value):
            words += [*own, value]
        elif is_secret:
            variable = "SGLANG_ARG_" + re.sub(r"\W", "_", name, flags=re.ASCII).upper()
            while variable in secrets:
                variable += "_"
            secrets[variable] = value
            words += [*own, f"${{{variable}}}"]
        else:
            words.append(word)
    return tuple(words), secrets


def value_of(args: Sequence[str], *flags: str) -> str | None:
    """Gives the value of the last of these flags, which is the one that counts."""
    words = [part for word in args for part in (word.split("=", 1) if word.startswith("-") else [word])]
    values = [value for flag, value in pairwise(words) if flag.replace("_", "-") in flags]
    return values[-1] if values else None


def tensor_parallel_groups(args: Sequence[str]) -> int:
    """Counts the groups of `tp` GPUs that a server takes. A size that is no number is left to the server to refuse."""
    sizes = (value_of(args, *flags) or "1" for flags in _MULTIPLYING_SIZES)
    return math.prod(max(1, int(size)) for size in sizes if size.isdecimal())


def as_shell_command(words: Sequence[str], own: Sequence[str]) -> str:
    """Quotes the words for a shell, which is to fill in only the variables among the recipe's `own`."""
    return " ".join(f'"{word}"' if word in own and VARIABLE.fullmatch(word) else shlex.quote(word) for word in words)
