"""The target on SGLang."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx

from draftmill.engines.protocol import ExtractionRequest, GenerationRequest, MemoryFit
from draftmill.engines.server.checks import ServerLimits
from draftmill.engines.server.engine import Asked, ServerClient
from draftmill.engines.server.http import Call, Credentials, Reply, blocking_client
from draftmill.engines.sglang.api import as_call, capture_payload, generation_payload, marked, read_reply
from draftmill.engines.sglang.checks import check_server
from draftmill.engines.sglang.command import PROGRAM, capture_flags, capture_ids, launch_flags, serving_flags
from draftmill.engines.sglang.launcher import LaunchedSGLang
from draftmill.engines.sglang.memory import beside_trainer, fit_to_gpus
from draftmill.engines.sglang.spool import SGLangSpool
from draftmill.errors import EngineError, first_line
from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.runtime.gpus import Gpu

_IDLE_SECONDS = 120
"""How long requests that were given up may take to leave the server."""


class SGLangEngine(ServerClient[SGLangSpool]):
    program = PROGRAM

    def forget(self) -> None:
        connection = self._connected()
        (url,) = connection.urls
        try:
            with blocking_client(url, connection.credentials, 2 * _IDLE_SECONDS) as client:
                client.post("/flush_cache", params={"timeout": _IDLE_SECONDS}).raise_for_status()
        except httpx.HTTPError as error:
            raise EngineError(f"SGLang did not empty its cache: {first_line(error)}") from None

    def _generation_call(self, request: GenerationRequest, asked: Asked, spool: SGLangSpool | None) -> Call:
        stops = list(self._target.stop_token_ids)
        payload = generation_payload(request, asked.sampling, stops, logprobs=asked.logprobs, seeded=asked.seeded)
        if asked.captures:
            payload |= marked(len(request.prompt_ids), in_int8=request.takes_int8)
        if asked.rivals:
            payload |= {"return_logprob": True, "top_logprobs_num": asked.rivals}
        return as_call(payload)

    def _capture_call(self, request: ExtractionRequest, spool: SGLangSpool) -> Call:
        return as_call(capture_payload(request))

    def _read_reply(self, body: dict[str, Any]) -> Reply:
        return read_reply(body)

    def _open_spool(self, folder: Path) -> SGLangSpool | None:
        return SGLangSpool(folder, self._layers) if self._layers else None

    def _check(
        self, url: str, client: httpx.Client, credentials: Credentials, spool: SGLangSpool | None
    ) -> ServerLimits:
        return check_server(url, client, credentials, self._target, self.settings, spool)

    def _beside_trainer(self, launch: LaunchSettings) -> Sequence[str]:
        return beside_trainer(launch, self._target, self._trainer_gpus)

    def _fit(self, settings: EngineSettings, weights: int, gpus: Sequence[Gpu]) -> MemoryFit | None:
        return fit_to_gpus(settings, self._target, weights, gpus)

    def _launch(self, launch: LaunchSettings, spool: Path) -> LaunchedSGLang:
        if self._layers:
            flags = [*capture_flags(capture_ids(self._target, self._layers)), *launch_flags(launch)]
        else:
            flags = serving_flags(self._target, self._speculation, launch)
        return LaunchedSGLang(self._target, launch, flags, spool)
