"""The released way to build SGLang's command."""

from collections.abc import Sequence

from draftmill.engines.sglang.command import launch_command, speculative_flags
from draftmill.target import Target


def serve_command(
    target: Target,
    drafter_path: str,
    draft_length: int,
    extra_flags: Sequence[str] = (),
    *,
    drafter_uses_mla: bool = False,
) -> str:
    flags = speculative_flags(target, drafter_path, draft_length, drafter_uses_mla=drafter_uses_mla)
    return launch_command(target, [*flags, *extra_flags])
