"""DFLASH and DSPARK on a CPU. SGLang's own loaders, draft models and verify loops run, and no kernel is added."""

import torch
from sglang.srt.arg_groups import choices, speculative_hook


class _AlsoOnCuda(str):
    """The device is still the CPU, but passes the two handlers' test for a GPU."""

    def startswith(self, prefix, *_):
        return "cuda" in prefix or super().startswith(prefix)


class _View:
    def __init__(self, view):
        self._view, self.device = view, _AlsoOnCuda(view.device)

    def __getattr__(self, name):
        return getattr(self._view, name)


_resolving_view = speculative_hook.resolving_view
speculative_hook.resolving_view = lambda server_args: _View(_resolving_view(server_args))
choices.DRAFT_ATTENTION_BACKEND_CHOICES.append("torch_native")
torch.Tensor.record_stream = lambda tensor, stream: None
