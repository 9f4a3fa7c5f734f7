"""SGLang's HTTP API: the requests that we send, and what its replies mean."""

import math
import uuid
from typing import Any

from draftmill.engines.protocol import ExtractionRequest, GenerationRequest, Sampling
from draftmill.engines.server.http import Call, Reply, TransientError
from draftmill.engines.sglang.capture import request_id

GENERATE = "/generate"


def as_call(payload: dict[str, Any]) -> Call:
    return Call(payload["rid"], GENERATE, payload, "/abort_request", {"rid": payload["rid"]})


def generation_payload(
    request: GenerationRequest, sampling: Sampling, stop_token_ids: list[int], *, logprobs: bool, seeded: bool = True
) -> dict[str, Any]:
    return {
        "rid": uuid.uuid4().hex,
        "input_ids": request.prompt_ids.tolist(),
        "return_logprob": logprobs,
        "sampling_params": {
            "max_new_tokens": request.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            **({"sampling_seed": request.seed} if seeded and sampling.temperature else {}),
            "stop_token_ids": stop_token_ids,
            # Spelt out, because a server can be given defaults of its own.
            "top_k": -1,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
        },
    }


def capture_payload(request: ExtractionRequest) -> dict[str, Any]:
    tokens = request.token_ids[:-1].tolist()  # The last token predicts nothing.
    sampling = {"max_new_tokens": 0, "temperature": 0}
    return {
        **marked(request.prompt_length, len(tokens), in_int8=request.takes_int8),
        "input_ids": tokens,
        "sampling_params": sampling,
    }


def marked(prompt_length: int, rows: int = 0, *, in_int8: bool) -> dict[str, Any]:
    """Gives the keys that have a request's states captured."""
    rid = request_id(prompt_length, rows, in_int8=in_int8)
    # Tokens that come from the prefix cache are not computed, and would have no rows.
    return {"rid": rid, "cache_salt": rid}


def read_reply(body: dict[str, Any]) -> Reply:
    meta = body["meta_info"]
    finish = meta["finish_reason"]
    if finish["type"] == "abort":  # It comes as HTTP 200, with a part of the answer.
        raise TransientError(f"the server aborted the request: {finish.get('message')}")
    return Reply(
        output_ids=body.get("output_ids") or [],
        prompt_tokens=meta["prompt_tokens"],
        output_tokens=meta["completion_tokens"],
        stopped=finish["type"] == "stop",
        logprobs=[math.nan if score is None else score for score, *_ in meta.get("output_token_logprobs") or ()],
        rivals=[{token: score for score, token, _ in top} for top in meta.get("output_top_logprobs") or ()],
        verification_steps=meta.get("spec_verify_ct"),
    )
