"""B1-B8: the keys that a dataset gets from its name alone. docs/reference/prompts.md credits each set."""

from typing import Any

CATALOG: dict[str, dict[str, Any]] = {
    "B1_glaive": {
        "source": "hf://glaiveai/glaive-function-calling-v2",
        "limit": 10_000,
        "later_turns": 2,  # Only a third of first replies are calls.
    },
    "B2_opencodeinstruct": {"source": "hf://nvidia/OpenCodeInstruct", "config": "train", "limit": 15_000},
    "B3_magicoder": {"source": "hf://ise-uiuc/Magicoder-Evol-Instruct-110K", "limit": 10_000},
    "B4_mixturethoughts": {"source": "hf://open-r1/Mixture-of-Thoughts", "config": "math", "limit": 10_000},
    "B5_openthoughts": {
        "source": "hf://open-thoughts/OpenThoughts-114k",
        "config": "metadata",  # The default one has a system prompt that orders its own reasoning markers.
        "where": {"domain": "math"},
        "limit": 10_000,
    },
    "B6_ultrachat": {
        "source": "hf://HuggingFaceH4/ultrachat_200k",
        "split": "train_sft",
        "limit": 15_000,
        "later_turns": 2,
    },
    "B7_sharegpt": {
        "source": "hf://Aeala/ShareGPT_Vicuna_unfiltered",
        "files": "ShareGPT_V4.3_unfiltered_cleaned_split.json",
        "group_by": "id",
        "numbered_pieces": True,
        "limit": 10_000,
        "later_turns": 2,
        # A piece that was cut from a long conversation can hold no user turn at all.
        "max_rejected": 0.2,
    },
    "B8_sweagent": {
        "source": "hf://nebius/SWE-agent-trajectories",
        "group_by": "instance_id",
        "limit": 8_000,
        "later_turns": 2,
    },
}
