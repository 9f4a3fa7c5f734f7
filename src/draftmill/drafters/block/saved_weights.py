"""The tensors of a saved block drafter."""

from collections.abc import Mapping

import torch
from torch import Tensor

from draftmill.drafters.block.config import BlockConfig
from draftmill.drafters.block.layout import HEAD
from draftmill.drafters.block.model import BlockModel
from draftmill.drafters.saved_tensors import check_tensors, is_same_table, read_vocabulary
from draftmill.errors import DrafterFormatError
from draftmill.target import Target
from draftmill.target.weights import read_embedding, read_head

_EMBEDDING = "embed_tokens.weight"


def decode_weights(config: BlockConfig, saved: Mapping[str, Tensor], target: Target) -> BlockModel:
    # speculators may keep copies of the target's weights, which only its loss reads.
    kept = {name: tensor for name, tensor in saved.items() if not name.startswith("verifier_")}
    tensors = {name.removeprefix("model.").removeprefix("logit_head."): tensor for name, tensor in kept.items()}
    if len(tensors) < len(kept):
        raise DrafterFormatError("it has a tensor under two names")
    size = config.draft_vocab_size or config.vocab_size
    vocabulary = read_vocabulary(size, config.vocab_size, tensors.pop("d2t", None), tensors.pop("t2d", None))
    for name, read in ((_EMBEDDING, read_embedding), (HEAD, lambda target: read_head(target)[vocabulary])):
        if name in tensors and not is_same_table(tensors.pop(name), read(target)):
            raise DrafterFormatError(
                f"{name} is not the target's: the drafter is for another model, or it trained that table too, "
                "which draftmill can't reproduce"
            )
    with torch.device("meta"):  # So that a wrong size in the config costs no memory.
        check_tensors(tensors, dict(BlockModel(config).named_parameters()))
    model = BlockModel(config)
    model.load_state_dict(tensors | {"vocabulary": vocabulary}, strict=False)
    return model
