"""Confirming, before it gets any work, that an SGLang server is what the recipe means."""

from collections.abc import Sequence
from typing import Any

import httpx

from draftmill.engines.protocol import Sampling
from draftmill.engines.server.checks import (
    TRIAL_EXTRACTION,
    TRIAL_GENERATION,
    ServedModel,
    ServerLimits,
    check_model,
    wait_for_trial,
)
from draftmill.engines.server.host import check_version
from draftmill.engines.server.http import Credentials, parse_reply
from draftmill.engines.server.spool import Spool
from draftmill.engines.sglang.api import GENERATE, capture_payload, generation_payload
from draftmill.engines.sglang.capture import SPOOL_VARIABLE
from draftmill.engines.sglang.command import PROGRAM, capture_flags, capture_ids
from draftmill.errors import EngineError
from draftmill.recipe import EngineSettings
from draftmill.target import Target

_WHY_SILENT = (
    f"Either draftmill's plugin is not installed in SGLang's environment, or its {SPOOL_VARIABLE} is not this folder "
    "on a shared disk"
)


def check_server(
    url: str,
    client: httpx.Client,
    credentials: Credentials,
    target: Target,
    settings: EngineSettings,
    spool: Spool | None,
) -> ServerLimits:
    # The trial request shows all that /health would, and that takes a whole second to answer.
    model, info = (parse_reply(client.get(path), credentials) for path in ("/model_info", "/server_info"))
    if "model_path" not in model or not {"max_req_len", "max_req_input_len"} <= info.keys():
        raise EngineError(f"engine.urls: {url} does not describe itself as SGLang does; name its servers, not a router")
    check_model(url, _served_model(model, info), target, settings)
    if spool:
        check_version(PROGRAM, str(info.get("version")), settings, f"{url} runs")
        _check_layers(url, info, target, spool.layers)
        payload = capture_payload(TRIAL_EXTRACTION)
        parse_reply(client.post(GENERATE, json=payload), credentials)
        wait_for_trial(url, client, spool, payload["rid"], _WHY_SILENT)
        spool.take(payload["rid"], TRIAL_EXTRACTION, target.shape.hidden_size)
    else:
        trial = generation_payload(TRIAL_GENERATION, Sampling(), [], logprobs=False)
        parse_reply(client.post(GENERATE, json=trial), credentials)
    longest = min(info["max_req_len"], info["max_req_input_len"])
    repeats = info.get("device") == "cpu" or bool(info.get("enable_deterministic_inference"))
    return ServerLimits(longest, info["max_req_len"] >= target.shape.context_length, repeats)


def _served_model(model: dict[str, Any], info: dict[str, Any]) -> ServedModel:
    has_overrides = info.get("json_model_override_args") not in (None, "{}")
    return ServedModel(
        path=str(model["model_path"]),
        names=[str(model.get("served_model_name"))],
        architectures=model.get("architectures") or (),
        revision=info.get("revision"),
        load_format=info.get("load_format"),
        overriding_flag="--json-model-override-args" if has_overrides else None,
    )


def _check_layers(url: str, info: dict[str, Any], target: Target, layers: Sequence[int]) -> None:
    ids = capture_ids(target, layers)
    if info.get("aux_hidden_state_capture") != "eagle3" or info.get("return_aux_hidden_state_layer_ids") != ids:
        flags = " ".join(capture_flags(ids))
        raise EngineError(f"{url} is not set up to capture layers {list(layers)}; start it with {flags}")
