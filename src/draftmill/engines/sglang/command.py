"""The command line that serves a drafter."""

import shlex

from draftmill.target import Target


def speculative_flags(drafter_path: str, draft_length: int) -> list[str]:
    return [
        *("--speculative-algorithm", "EAGLE3"),
        *("--speculative-draft-model-path", drafter_path),
        *("--speculative-num-steps", str(draft_length)),
        *("--speculative-eagle-topk", "1"),
        # SGLang counts the token that the target has just produced.
        *("--speculative-num-draft-tokens", str(draft_length + 1)),
    ]


def serve_command(target: Target, drafter_path: str, draft_length: int) -> str:
    words = ["python", "-m", "sglang.launch_server", "--model-path", target.model]
    if target.hub_revision:
        words += ["--revision", target.hub_revision]
    if target.trust_remote_code:
        words.append("--trust-remote-code")
    return shlex.join(words + speculative_flags(drafter_path, draft_length))
