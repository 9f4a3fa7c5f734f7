"""Prints the memory fraction that SGLang itself chooses for Kimi-K2.5, for each case on standard input.

It runs in SGLang's environment. The sums are SGLang's; only the card and the parsed arguments are stood in for.
"""

import json
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import rig.serve_cpu  # noqa: F401  (It lets transformers and SGLang import on a plain CPU.)

sys.modules["sglang.srt.arg_groups.model_overrides.qwen3_vl"] = MagicMock()

from sglang.srt.arg_groups import cuda_graph_hook, memory_hook  # noqa: E402
from sglang.srt.arg_groups.model_overrides import nemotron_decision  # noqa: E402


def fraction(mebibytes, sees, chunk=None, requests=None):
    phases = {phase: SimpleNamespace(max_bs=None, bs=None, backend="on") for phase in ("decode", "prefill")}
    arguments = SimpleNamespace(
        **dict.fromkeys(["mem_fraction_static", "max_total_tokens", "enable_symm_mem", "language_only"]),
        **dict.fromkeys(["language_model_only", "disaggregation_mode", "attention_backend", "moe_a2a_backend"]),
        **{"device": "cuda", "model_path": "kimi", "tp_size": 8, "pp_size": 1, "attn_dp_size": 1},
        chunked_prefill_size=chunk,
        max_running_requests=requests,
        cuda_graph_config=SimpleNamespace(**phases),
    )
    model = SimpleNamespace(
        is_multimodal=sees,
        hf_config=SimpleNamespace(vision_config=SimpleNamespace(num_hidden_layers=27, hidden_size=1152)),
    )
    vars(memory_hook).update(
        resolving_view=lambda given: given,
        resolved_view=lambda given: given,
        declare_resolution=lambda given, _, **values: vars(given).update(values),
        get_device_memory_capacity=lambda _: mebibytes,
        model_config_of=lambda _: model,
        use_mla_backend=lambda _: True,
        attn_dp_enabled_of=lambda _: False,
        post_capture_kv_sizing_planned=lambda _: False,
        record_post_capture_kv_sizing_plan=lambda *_: None,
        get_platform=lambda: SimpleNamespace(is_xpu=False),
    )
    cuda_graph_hook.generate_decode_cuda_graph_batch_sizes = lambda _, most: [most]
    nemotron_decision.apply_nemotron_decision_prefill_defaults = lambda *_, **__: None
    nemotron_decision.nemotron_decision_activation_reserve_mb = lambda *_: None
    memory_hook.handle_gpu_memory_settings(arguments)
    memory_hook.handle_mem_fraction_static(arguments)
    return arguments.mem_fraction_static


print(json.dumps([fraction(**case) for case in json.load(sys.stdin)]))
