"""The target on vLLM."""

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx

from draftmill.engines.protocol import ExtractionRequest, GenerationRequest, MemoryFit
from draftmill.engines.server.checks import ServerLimits
from draftmill.engines.server.engine import Asked, ServerClient
from draftmill.engines.server.http import Call, Credentials, Reply
from draftmill.engines.vllm.api import as_call, capture_payload, generation_payload, marked, read_reply
from draftmill.engines.vllm.checks import check_server
from draftmill.engines.vllm.command import PROGRAM, capture_flags, launch_flags, serving_flags
from draftmill.engines.vllm.launcher import LaunchedVllm
from draftmill.engines.vllm.memory import beside_trainer, fit_to_gpus
from draftmill.engines.vllm.spool import VllmSpool
from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.runtime.gpus import Gpu

_COUNTING_FLAGS = ("--per-request-spec-decode-metrics", "summary")


class VllmEngine(ServerClient[VllmSpool]):
    program = PROGRAM
    _cache_salt: str | None = None

    def forget(self) -> None:
        """Requests share cached prompts only with those of the same salt."""
        self._cache_salt = uuid.uuid4().hex

    def _generation_call(self, request: GenerationRequest, asked: Asked, spool: VllmSpool | None) -> Call:
        request_id = spool.new_request_id(is_wanted=asked.captures) if spool else uuid.uuid4().hex
        top_logprobs = asked.rivals if asked.logprobs or asked.rivals else None
        stops = list(self._target.stop_token_ids)
        payload = generation_payload(request_id, request, asked.sampling, stops, top_logprobs)
        return as_call(payload | (marked(request_id) if asked.captures else {"cache_salt": self._cache_salt}))

    def _capture_call(self, request: ExtractionRequest, spool: VllmSpool) -> Call:
        return as_call(capture_payload(spool.new_request_id(is_wanted=True), request))

    def _read_reply(self, body: dict[str, Any]) -> Reply:
        return read_reply(body)

    def _open_spool(self, folder: Path) -> VllmSpool | None:
        """A server that someone else has started may save states that we don't ask for, and those must be deleted."""
        return VllmSpool(folder, self._layers or ()) if self._layers or self.settings.urls else None

    def _check(self, url: str, client: httpx.Client, credentials: Credentials, spool: VllmSpool | None) -> ServerLimits:
        return check_server(url, client, credentials, self._target, self.settings, spool)

    def _beside_trainer(self, launch: LaunchSettings) -> Sequence[str]:
        return beside_trainer(launch, self._target, self._trainer_gpus)

    def _fit(self, settings: EngineSettings, weights: int, gpus: Sequence[Gpu]) -> MemoryFit | None:
        return fit_to_gpus(settings, self._target, weights, gpus, self._layers or ())

    def _launch(self, launch: LaunchSettings, spool: Path) -> LaunchedVllm:
        if self._layers:
            flags = [*capture_flags(self._target, self._layers, str(spool)), *launch_flags(launch)]
        else:
            flags = serving_flags(self._target, self._speculation, launch)
            flags += _COUNTING_FLAGS if self._speculation else ()
        return LaunchedVllm(self._target, launch, flags, spool)
