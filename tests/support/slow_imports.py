"""What a run imports, for the process that `forked.py` forks from."""

import gc

import s3fs  # noqa: F401
import torch.utils.tensorboard  # noqa: F401
from transformers import LlamaForCausalLM  # noqa: F401

import draftmill.drafters.eagle3.family
import draftmill.drafters.ngram.sweep
import draftmill.engines.embedded
import draftmill.flows.build
import draftmill.report.charts  # noqa: F401

gc.freeze()
