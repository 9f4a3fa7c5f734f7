"""Confirming, before it gets any work, that a server is what the recipe means."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from draftmill.engines.protocol import ExtractionRequest, GenerationRequest, Sampling
from draftmill.engines.sglang.capture import SPOOL_VARIABLE
from draftmill.engines.sglang.command import capture_flags, capture_ids
from draftmill.engines.sglang.http import (
    Credentials,
    RefusedError,
    ServerFaultError,
    blocking_client,
    capture_payload,
    generation_payload,
    parse_reply,
)
from draftmill.engines.sglang.spool import Spool
from draftmill.errors import EngineError, first_line
from draftmill.recipe import EngineSettings
from draftmill.runtime.progress import raise_if_stopped
from draftmill.target import Target
from draftmill.target.weight_files import weights_digest

TESTED_VERSIONS = ("1.0.1",)
CHECK_SECONDS = 300
_TRIAL_TOKENS = np.arange(1, 9, dtype=np.int32)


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
class Capture:
    layers: Sequence[int]
    spool: Spool


def check_server(
    url: str, target: Target, settings: EngineSettings, credentials: Credentials, capture: Capture | None
) -> ServerLimits:
    try:
        with blocking_client(url, credentials, CHECK_SECONDS) as client:
            # The trial request shows all that /health would, and that takes a whole second to answer.
            model, info = (parse_reply(client.get(path), credentials) for path in ("/model_info", "/server_info"))
            _check_model(url, model, info, target, settings)
            if capture:
                _check_capture_settings(url, info, target, settings, capture.layers)
                _check_spool(url, client, credentials, target, capture.spool)
            else:
                trial = generation_payload(
                    GenerationRequest("trial", _TRIAL_TOKENS, 1), Sampling(), 1, [], logprobs=False
                )
                parse_reply(client.post("/generate", json=trial), credentials)
    except httpx.RequestError as error:
        raise ServerFaultError(first_line(error)) from None
    except RefusedError as error:
        raise EngineError(f"{url} refused a first request, with {error}") from None
    longest = min(info["max_req_len"], info["max_req_input_len"])
    repeats = info.get("device") == "cpu" or bool(info.get("enable_deterministic_inference"))
    return ServerLimits(longest, info["max_req_len"] >= target.shape.context_length, repeats)


def _check_model(
    url: str, model: dict[str, Any], info: dict[str, Any], target: Target, settings: EngineSettings
) -> None:
    if "model_path" not in model or not {"max_req_len", "max_req_input_len"} <= info.keys():
        raise EngineError(f"engine.urls: {url} does not describe itself as SGLang does; name its servers, not a router")
    served = str(model["model_path"])
    names = {served, str(model.get("served_model_name"))}
    snapshot = re.search(rf"/models--{re.escape(target.model.replace('/', '--'))}/snapshots/(\w+)/?$", served)
    same_folder = target.is_local and Path(served).resolve() == Path(target.model).resolve()
    if not (names & {target.model, settings.served_model} or snapshot or same_folder):
        raise EngineError(
            f"{url} serves {served}, not {target.model}; if those are the same weights, set engine.served_model"
        )
    if target.architecture not in (model.get("architectures") or [target.architecture]):
        raise EngineError(f"{url} serves a {model['architectures'][0]}, and {target.model} is a {target.architecture}")
    # Its output would be stored under the target's revision.
    if info.get("load_format") == "dummy":
        raise EngineError(f"{url} has random weights: it was started with --load-format dummy")
    if info.get("json_model_override_args") not in (None, "{}"):
        raise EngineError(f"{url} was started with --json-model-override-args; put those in the model's config.json")
    revision = snapshot[1] if snapshot else info.get("revision") or ""
    commit = target.hub_revision
    if commit and re.fullmatch(r"[0-9a-f]{40}", revision) and revision not in (commit, target.revision):
        weights = weights_digest(target.model, revision)
        if weights is None or weights != weights_digest(target.model, commit):
            raise EngineError(f"{url} serves revision {revision} of {target.model}, not {commit}")


def _check_capture_settings(
    url: str, info: dict[str, Any], target: Target, settings: EngineSettings, layers: Sequence[int]
) -> None:
    if info.get("version") not in TESTED_VERSIONS and not settings.allow_untested_version:
        raise EngineError(
            f"{url} runs SGLang {info.get('version')}, and capture, which hooks its internals, is tested on "
            f"{', '.join(TESTED_VERSIONS)}; use that, or set engine.allow_untested_version"
        )
    ids = capture_ids(target, layers)
    if info.get("aux_hidden_state_capture") != "eagle3" or info.get("return_aux_hidden_state_layer_ids") != ids:
        flags = " ".join(capture_flags(ids))
        raise EngineError(f"{url} is not set up to capture layers {list(layers)}; start it with {flags}")


def _check_spool(url: str, client: httpx.Client, credentials: Credentials, target: Target, spool: Spool) -> None:
    """Capture a few tokens, the way that real samples will be."""
    probe = ExtractionRequest("trial", _TRIAL_TOKENS, prompt_length=4)
    payload = capture_payload(probe)
    parse_reply(client.post("/generate", json=payload), credentials)
    replied = time.monotonic()
    while not spool.has_answer(payload["rid"]):
        raise_if_stopped()
        if spool.is_silent_since(replied):
            client.get("/health")  # If it has died meanwhile, that is the cause.
            raise SilentSpoolError(
                f"engine.spool: {url} took a request, but no states came to {spool.folder}. Either draftmill's plugin "
                f"is not installed in SGLang's environment, or its {SPOOL_VARIABLE} is not this folder on a shared disk"
            )
        time.sleep(0.02)
    spool.take(payload["rid"], probe, target.shape.hidden_size)
