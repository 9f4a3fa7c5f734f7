"""The bodies that we send to `/generate`."""

import uuid
from typing import Any

from draftmill.engines.protocol import ExtractionRequest, GenerationRequest, Sampling
from draftmill.engines.sglang.capture import request_id


def generation_payload(
    request: GenerationRequest,
    sampling: Sampling,
    max_new_tokens: int,
    stop_token_ids: list[int],
    *,
    logprobs: bool,
    seeded: bool = True,
) -> dict[str, Any]:
    return {
        "rid": uuid.uuid4().hex,
        "input_ids": request.prompt_ids.tolist(),
        "return_logprob": logprobs,
        "sampling_params": {
            "max_new_tokens": max_new_tokens,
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
    return {**marked(request.prompt_length, len(tokens)), "input_ids": tokens, "sampling_params": sampling}


def marked(prompt_length: int, rows: int = 0) -> dict[str, Any]:
    """The keys that have a request's states captured."""
    rid = request_id(prompt_length, rows)
    # Tokens that come from the prefix cache are not computed, and would have no rows.
    return {"rid": rid, "cache_salt": rid}
