"""How full the generate stage keeps a server: python benchmarks/client_utilisation.py

The server is simulated, because the CPU can't run 256 real answers at once. It speaks SGLang's protocol on loopback, in
a process of its own, and holds a slot for a fixed time a token. The client, the stage and the store are the real ones.

A token takes 5 ms, and answers' lengths are log-normal, with a median of 470 tokens and a longest of 16,000. The last
long answers run on with nothing left to send. That is paid once a run, since datasets share the slots.
"""

import asyncio
import json
import multiprocessing
import socket
import tempfile
import time
from typing import Any

import httpx
import numpy as np
import uvicorn

from draftmill.recipe import parse_recipe
from draftmill.samples.tables import PROMPTS, PROMPTS_SCHEMA
from draftmill.stages.generate import generate
from draftmill.stages.step import Node, Step
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact, Spec, Store
from draftmill.store.tables import PARQUET, encode_rows
from draftmill.target import Shape, Target

SLOTS, SAMPLES, PROMPT_TOKENS = 256, 6000, 512
MEDIAN_TOKENS, SIGMA, MAX_TOKENS = 470, 1.1, 16_000
SECONDS_PER_TOKEN = 0.005
CONTEXT, STOP = 32_768, 2
TARGET = Target(
    "simulated", "0", "LlamaForCausalLM", "bfloat16", Shape(8, 8, 8, 1, 1, 8, 1000, CONTEXT, 0, {}), False, (STOP,)
)


class SimulatedServer:
    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(SLOTS)
        self._lengths = np.random.default_rng(0)
        self._spans: list[tuple[float, float]] = []

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        body, more = b"", True
        while more:
            message = await receive()
            body, more = body + message.get("body", b""), message.get("more_body", False)
        if scope["path"] == "/generate":
            reply = await self._generate(json.loads(body))
        elif scope["path"] == "/spans":
            reply = {"spans": self._spans}
        else:
            reply = {"model_path": TARGET.model, "max_req_len": CONTEXT, "max_req_input_len": CONTEXT}
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": json.dumps(reply).encode()})

    async def _generate(self, request: dict[str, Any]) -> dict[str, Any]:
        sampling = request["sampling_params"]
        if sampling["max_new_tokens"] == 1:  # The client's trial request, before any work.
            return {}
        length = int(np.clip(self._lengths.lognormal(np.log(MEDIAN_TOKENS), SIGMA), 1, MAX_TOKENS))
        async with self._slots:
            start = time.monotonic()
            await asyncio.sleep(length * SECONDS_PER_TOKEN)
            self._spans.append((start, start + length * SECONDS_PER_TOKEN))
        output = [500] * (length - 1) + [STOP]
        meta = {
            "finish_reason": {"type": "stop"},
            "prompt_tokens": len(request["input_ids"]),
            "completion_tokens": length,
            "output_token_logprobs": [[-0.123456789, token, None] for token in output],
        }
        return {"text": "word " * length, "output_ids": output, "meta_info": meta}


def serve(listener: socket.socket) -> None:
    uvicorn.Server(uvicorn.Config(SimulatedServer(), lifespan="off", log_level="warning")).run([listener])


def store_prompts(store: Store) -> Artifact:
    writer = store.writer(Spec(stage="tokenize", stage_version=0, dataset="simulated", settings={}))
    rows = [{"sample_id": str(n), "split_key": 0.5, "prompt_ids": [500] * PROMPT_TOKENS} for n in range(SAMPLES)]
    shard = writer.commit(f"{PROMPTS}0", "", encode_rows(rows, PROMPTS_SCHEMA), suffix=PARQUET, rows=SAMPLES)
    return writer.finish([shard], rows=SAMPLES)


def busy_share(spans: np.ndarray, until: float) -> float:
    return float((spans[:, 1].clip(max=until) - spans[:, 0]).sum() / (SLOTS * (until - spans[:, 0].min())))


def main() -> None:
    listener = socket.create_server(("127.0.0.1", 0), backlog=2 * SLOTS)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    server = multiprocessing.get_context("spawn").Process(target=serve, args=(listener,), daemon=True)
    server.start()
    with tempfile.TemporaryDirectory() as folder:
        recipe = parse_recipe(
            {
                "target": {"model": TARGET.model},
                "datasets": [{"name": "simulated", "source": "unread.jsonl"}],
                "engine": {"kind": "sglang", "urls": [url], "concurrency": SLOTS},
                "generation": {"max_new_tokens": MAX_TOKENS, "temperature": 1},
            }
        )
        no_template: Any = None  # The prompts are stored as token ids.
        workspace = Workspace(recipe, Store(folder), TARGET, no_template, until="generate")
        prompts = {Node("tokenize", "simulated"): store_prompts(workspace.store)}
        try:
            generations = generate(Step(workspace, Node("generate", "simulated"), prompts))
            spans = np.array(httpx.get(f"{url}/spans", trust_env=False).json()["spans"])
        finally:
            workspace.engine.release()
            server.terminate()
    result = {
        "samples": generations.manifest.rows,
        "requests": len(spans),
        "longest_answer": round(np.ptp(spans, axis=1).max() / SECONDS_PER_TOKEN),
        "busy_while_prompts_remain": round(busy_share(spans, until=spans[:, 0].max()), 4),
        "busy_to_the_last_answer": round(busy_share(spans, until=spans[:, 1].max()), 4),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
