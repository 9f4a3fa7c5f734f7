"""vLLM's HTTP API for tokens: the requests that we send, and what its replies mean."""

import math
from typing import Any

from draftmill.engines.protocol import ExtractionRequest, GenerationRequest, Sampling
from draftmill.engines.server.http import Call, Reply, TransientError

GENERATE = "/inference/v1/generate"
SERVERS_PREFIX = "generate-tokens-"
"""vLLM puts this before the id that a request is given."""
_NO_LOGPROB = -9999.0


def as_call(payload: dict[str, Any]) -> Call:
    request_id = payload["request_id"]
    return Call(
        request_id, GENERATE, payload, "/inference/v1/abort_requests", {"request_ids": SERVERS_PREFIX + request_id}
    )


def generation_payload(
    request_id: str, request: GenerationRequest, sampling: Sampling, stop_token_ids: list[int], top_logprobs: int | None
) -> dict[str, Any]:
    """With a `top_logprobs` of 0, only the chosen tokens' come. This route applies none of the model's defaults."""
    return {
        "request_id": request_id,
        "token_ids": request.prompt_ids.tolist(),
        "sampling_params": {
            "max_tokens": request.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            **({"seed": request.seed} if sampling.temperature else {}),
            "stop_token_ids": stop_token_ids,
            "logprobs": top_logprobs,
            "detokenize": False,
        },
    }


def capture_payload(request_id: str, request: ExtractionRequest, top_logprobs: int | None = None) -> dict[str, Any]:
    """The last token predicts nothing, and is not sent. vLLM must generate one, which has no row."""
    prompt = GenerationRequest(request.sample_id, request.token_ids[:-1], max_new_tokens=1)
    return generation_payload(request_id, prompt, Sampling(), [], top_logprobs) | marked(request_id)


def marked(request_id: str) -> dict[str, Any]:
    """Gives the keys that have the output's states saved too. The salt keeps out rows that others have computed."""
    return {"kv_transfer_params": {"include_output_tokens": True}, "cache_salt": request_id}


def saves_states(body: dict[str, Any]) -> bool:
    return "hidden_states_path" in (body.get("kv_transfer_params") or {})


def read_reply(body: dict[str, Any]) -> Reply:
    (choice,) = body["choices"]
    if choice["finish_reason"] not in ("stop", "length"):  # It comes as HTTP 200, with a part of the answer.
        raise TransientError(f"the server gave the request up: {choice['finish_reason']}")
    output = choice["token_ids"] or []
    scored = (choice.get("logprobs") or {}).get("content") or ()
    return Reply(
        output_ids=output,
        prompt_tokens=body["usage"]["prompt_tokens"],
        output_tokens=body["usage"]["completion_tokens"],
        stopped=choice["finish_reason"] == "stop",
        logprobs=[math.nan if each["logprob"] <= _NO_LOGPROB else each["logprob"] for each in scored],
        rivals=[{top["token_id"]: top["logprob"] for top in each["top_logprobs"]} for each in scored],
        verification_steps=_steps(body, len(output)),
    )


def _steps(body: dict[str, Any], tokens: int) -> int | None:
    """vLLM counts only the steps that had a draft. Any other step gave one token, as the prefill did."""
    counts = (body.get("metrics") or {}).get("speculative_decoding")
    if not counts:
        return None
    return int(max(counts["num_spec_steps"], tokens - 1 - counts["num_accepted_draft_tokens"]))
