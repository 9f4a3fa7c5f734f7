"""The shell commands that serve a drafter, or the target alone."""

import shlex
from dataclasses import replace
from pathlib import Path

from draftmill.engines.serving import ServingBackend, Speculation
from draftmill.recipe import LaunchSettings
from draftmill.store import Artifact
from draftmill.store.files import S3_SCHEME
from draftmill.target import Target


def serve_command(
    backend: ServingBackend,
    target: Target,
    stored: Artifact | Path | None,
    speculation: Speculation,
    launch: LaunchSettings | None,
) -> str:
    """A drafter on S3 is fetched first, since a server reads only folders."""
    if not (isinstance(stored, Artifact) and backend.reads_folder(speculation)):
        return backend.command(target, speculation, launch)
    if not stored.uri.startswith(S3_SCHEME):
        return backend.command(target, replace(speculation, path=stored.uri), launch)
    folder = f"./drafter-{stored.manifest.spec.fingerprint}"
    command = backend.command(target, replace(speculation, path=folder), launch)
    return f"{shlex.join(['aws', 's3', 'sync', stored.uri, folder])} && {command}"
