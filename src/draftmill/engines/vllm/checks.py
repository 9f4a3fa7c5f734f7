"""Confirming, before it gets any work, that a vLLM server is what the recipe means."""

import shlex
import uuid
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
from draftmill.engines.vllm import guard
from draftmill.engines.vllm.api import GENERATE, capture_payload, generation_payload, read_reply, saves_states
from draftmill.engines.vllm.command import PROGRAM, capture_flags, capture_ids
from draftmill.engines.vllm.spool import VllmSpool
from draftmill.engines.vllm.states import can_run_here, find_final_norm, layers_in, trial_states
from draftmill.errors import EngineError
from draftmill.recipe import EngineSettings
from draftmill.target import Target

_TRIAL_RIVALS = 8
_WHY_SILENT = "Its shared_storage_path is not this folder on a shared disk"


def check_server(
    url: str,
    client: httpx.Client,
    credentials: Credentials,
    target: Target,
    settings: EngineSettings,
    spool: VllmSpool | None,
) -> ServerLimits:
    cards = parse_reply(client.get("/v1/models"), credentials).get("data")
    if not (cards and cards[0].get("max_model_len") and cards[0].get("root")):
        raise EngineError(f"engine.urls: {url} does not describe itself as vLLM does; name its servers, not a router")
    response = client.get(guard.DESCRIPTION_PATH)
    description = {} if response.status_code == 404 else parse_reply(response, credentials)
    check_model(url, _served_model(cards, description), target, settings)

    if spool and spool.layers:
        version = parse_reply(client.get("/version"), credentials).get("version")
        check_version(PROGRAM, str(version), settings, f"{url} runs")
        _check_capture(url, client, credentials, target, spool, description.get("layer_ids"))
    else:
        request_id = spool.new_request_id(is_wanted=False) if spool else uuid.uuid4().hex
        trial = generation_payload(request_id, TRIAL_GENERATION, Sampling(), [], None)
        if saves_states(_post(url, client, credentials, trial)) and not spool:
            raise EngineError(
                f"engine.spool: {url} saves the states of every request; name its folder, so that they are deleted"
            )
    longest = cards[0]["max_model_len"]
    return ServerLimits(longest, longest >= target.shape.context_length)


def _check_capture(
    url: str,
    client: httpx.Client,
    credentials: Credentials,
    target: Target,
    spool: VllmSpool,
    stated_ids: list[int] | None,
) -> None:
    """Captures a few tokens, the way that real samples will be. A server without the guard states no ids."""
    flags = shlex.join(capture_flags(target, spool.layers, str(spool.folder)))
    not_set_up = f"{url} is not set up to capture layers {list(spool.layers)}; start it with {flags}"
    if stated_ids is not None and sorted(stated_ids) != capture_ids(target, spool.layers):
        raise EngineError(not_set_up)
    if stated_ids is None and not can_run_here(target):
        raise EngineError(
            f"{url} does not say which layers it captures, and {target.model} can't be run here to find out. Install "
            f"draftmill beside vLLM with --no-deps, and start it with --middleware {guard.__name__}.Guard"
        )

    # A spool of its own has no norm yet, whatever the servers that were checked before have shown.
    trial_spool = VllmSpool(spool.folder, spool.layers)
    try:
        request_id = trial_spool.new_request_id(is_wanted=True)
        body = _post(url, client, credentials, capture_payload(request_id, TRIAL_EXTRACTION, _TRIAL_RIVALS))
        if not saves_states(body):
            raise EngineError(not_set_up)
        wait_for_trial(url, client, trial_spool, request_id, _WHY_SILENT)
        try:
            captured = trial_spool.take(request_id, TRIAL_EXTRACTION, target.shape.hidden_size)
        except EngineError as error:
            raise EngineError(f"{url}: {error}. It must run as this user, with {flags}") from None
    finally:
        trial_spool.close()
    if stated_ids is None and layers_in(captured, trial_states(target)) != list(spool.layers):
        raise EngineError(not_set_up)
    spool.final_norm = find_final_norm(url, target, captured.final[-1], read_reply(body).rivals[0])


def _post(url: str, client: httpx.Client, credentials: Credentials, payload: dict[str, Any]) -> dict[str, Any]:
    response = client.post(GENERATE, json=payload)
    if response.status_code == 403 and "--enable-scale-out" in response.text:
        raise EngineError(f"{url} takes no token ids; start it with --enable-scale-out")
    return parse_reply(response, credentials)


def _served_model(cards: list[dict[str, Any]], description: dict[str, Any]) -> ServedModel:
    return ServedModel(
        path=str(cards[0]["root"]),
        names=[str(card.get("id")) for card in cards if not card.get("parent")],  # One with a parent is an adapter.
        architectures=description.get("architectures") or (),
        revision=description.get("revision"),
        load_format=description.get("load_format"),
        overriding_flag="--hf-overrides" if description.get("has_overrides") else None,
    )
