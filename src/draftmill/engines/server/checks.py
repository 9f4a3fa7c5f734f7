"""What a check of a server finds, and the parts of it that every engine shares."""

import re
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np

from draftmill.engines.protocol import ExtractionRequest, GenerationRequest
from draftmill.engines.server.spool import Spool
from draftmill.errors import EngineError
from draftmill.recipe import EngineSettings
from draftmill.runtime.progress import raise_if_stopped
from draftmill.target import Target
from draftmill.target.weight_files import weights_digest

CHECK_SECONDS = 300
_TRIAL_TOKENS = np.arange(1, 9, dtype=np.int32)
TRIAL_GENERATION = GenerationRequest("trial", _TRIAL_TOKENS, 1)
TRIAL_EXTRACTION = ExtractionRequest("trial", _TRIAL_TOKENS, prompt_length=4)


class SilentSpoolError(EngineError):
    """A trial request's states never arrived."""


@dataclass(frozen=True)
class ServerLimits:
    max_tokens: int
    """The longest sample, prompt and output, that it can both generate and extract."""
    has_full_context: bool
    repeats_with_seeds: bool = True
    """On a GPU, sums depend on the batch unless the server is deterministic. A seed then only slows its sampler."""


@dataclass(frozen=True)
class ServedModel:
    """What a server says of its model."""

    path: str
    names: Collection[str]
    architectures: Sequence[str] = ()
    revision: str | None = None
    load_format: str | None = None
    overriding_flag: str | None = None
    """The flag by which it changes the model's config, if it was given one."""


def check_model(url: str, served: ServedModel, target: Target, settings: EngineSettings) -> None:
    snapshot = re.search(rf"/models--{re.escape(target.model.replace('/', '--'))}/snapshots/(\w+)/?$", served.path)
    same_folder = target.is_local and Path(served.path).resolve() == Path(target.model).resolve()
    if not ({served.path, *served.names} & {target.model, settings.served_model} or snapshot or same_folder):
        raise EngineError(
            f"{url} serves {served.path}, not {target.model}; if those are the same weights, set engine.served_model"
        )
    if target.architecture not in (served.architectures or [target.architecture]):
        raise EngineError(f"{url} serves a {served.architectures[0]}, and {target.model} is a {target.architecture}")
    # Its output would be stored under the target's revision.
    if served.load_format == "dummy":
        raise EngineError(f"{url} has random weights: it was started with --load-format dummy")
    if served.overriding_flag:
        raise EngineError(f"{url} was started with {served.overriding_flag}; put those in the model's config.json")
    revision = snapshot[1] if snapshot else served.revision or ""
    commit = target.hub_revision
    if commit and re.fullmatch(r"[0-9a-f]{40}", revision) and revision not in (commit, target.revision):
        weights = weights_digest(target.model, revision)
        if weights is None or weights != weights_digest(target.model, commit):
            raise EngineError(f"{url} serves revision {revision} of {target.model}, not {commit}")


def wait_for_trial(url: str, client: httpx.Client, spool: Spool, request_id: str, likely_cause: str) -> None:
    replied = time.monotonic()
    while not spool.has_answer(request_id):
        raise_if_stopped()
        if spool.is_silent_since(replied):
            client.get("/health")  # If it has died meanwhile, that is the cause.
            raise SilentSpoolError(
                f"engine.spool: {url} took a request, but no states came to {spool.folder}. {likely_cause}"
            )
        time.sleep(0.02)
