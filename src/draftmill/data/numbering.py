"""Testing a recipe's statement of how SGLang numbers the target's layers.

SGLang agrees with itself whatever the statement, so its states are compared with those of transformers. Only the
first few layers are loaded, on the CPU.
"""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from draftmill.engines import Engine, ExtractionRequest, Refusal
from draftmill.errors import RecipeError, first_line
from draftmill.integrity.second_pass import MAX_MEASURED_TOLERANCE
from draftmill.integrity.tensors import row_errors
from draftmill.target import Target

logger = logging.getLogger(__name__)

NUMBERING_CONFIRMED = "numbering_confirmed"
"""Its key in the stats of the extract and validate artifacts."""
_TRIAL_TOKENS = 64


def rests_on_a_statement(target: Target, engine_kind: str) -> bool:
    return target.stated_numbering is not None and engine_kind != "transformers"


def confirm_numbering(target: Target, engine: Engine, request: ExtractionRequest, layers: Sequence[int]) -> bool:
    """Raises a RecipeError if the statement is wrong. Gives False, with a warning, if it can't be tested."""
    tokens, layer = request.token_ids[:_TRIAL_TOKENS], layers[0]
    (captured,) = engine.extract([[ExtractionRequest(request.sample_id, tokens, 1)]], layers)
    try:
        if isinstance(captured, Refusal):
            raise ValueError(captured.reason)
        expected = _first_states(target, torch.tensor(tokens[:-1], dtype=torch.long), layer + 2)
    except Exception as error:  # The model's code can raise anything on a config that was cut short.
        logger.warning("target.layer_numbering could not be tested against transformers: %s", first_line(error))
        return False
    first = captured.aux[:, : target.shape.hidden_size]
    errors = [row_errors(first, states).median().item() for states in expected]
    nearest = errors.index(min(errors))
    if nearest == layer and errors[layer] < MAX_MEASURED_TOLERANCE:
        return True
    other, shift = ("inputs", -1) if target.stated_numbering == "outputs" else ("outputs", 1)
    if nearest == layer + shift and errors[nearest] < MAX_MEASURED_TOLERANCE:
        found = f"is transformers' layer {nearest}; set it to {other}"
    else:
        found = "is none of transformers' states near it, so neither numbering fits this class"
    raise RecipeError(f"target.layer_numbering: with {target.stated_numbering}, SGLang's layer {layer} {found}")


def _first_states(target: Target, tokens: Tensor, count: int) -> list[Tensor]:
    """Gives the inputs of the first `count` layers, each [tokens, hidden]."""
    from transformers import AutoConfig  # Few runs come here, and the import takes seconds.

    from draftmill.engines.loading import load_model

    config = AutoConfig.from_pretrained(target.model, **target.load_options)
    text, depth = config.get_text_config(), target.shape.num_layers
    for key, value in list(vars(text).items()):
        if isinstance(value, list) and len(value) == depth:  # One entry for each layer.
            setattr(text, key, value[:count])
    text.num_hidden_layers = min(count, depth)
    model = load_model(target, torch.float32, config=config)
    with torch.no_grad():
        output = model(tokens[None], output_hidden_states=True, use_cache=False, logits_to_keep=1)
    return [states[0] for states in output.hidden_states[:-1]]
