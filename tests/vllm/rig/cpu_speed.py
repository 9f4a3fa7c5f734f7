"""Takes out what makes the rig slow and shows nothing: importing vLLM in each process, and the interpreter's upkeep."""

import dataclasses
import gc
import multiprocessing
import os
from types import SimpleNamespace

from triton.runtime import interpreter
from vllm.model_executor.models import registry
from vllm.utils import system_utils

# The interpreter swaps Triton's language for its own at each call, and back. Nothing here needs it swapped back.
_patch_language = interpreter._patch_lang
_patched = set()


def patch_once(kernel):
    if kernel.__module__ not in _patched:
        _patched.add(kernel.__module__)
        _patch_language(kernel)
    return SimpleNamespace(restore=lambda: None)


interpreter._patch_lang = patch_once
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)  # As in a compiled kernel.

# vLLM keeps CUDA out of its first process, and there is no CUDA here.
registry._run_in_subprocess = lambda inspect: inspect()
system_utils.get_mp_context = lambda: multiprocessing.get_context("fork")
os.register_at_fork(before=gc.freeze)
