import pytest

from draftmill.engines.sglang.command import sglang_layer_ids
from draftmill.errors import RecipeError
from draftmill.target.families import family_of


@pytest.mark.parametrize(
    ("architecture", "ours", "theirs"),
    [
        ("LlamaForCausalLM", [4, 16, 28], [3, 15, 27]),
        ("Qwen3MoeForCausalLM", [1, 16, 28], [0, 15, 27]),
        ("KimiK25ForConditionalGeneration", [3, 31, 59], [3, 31, 59]),
        ("DeepseekV3ForCausalLM", [2, 4, 6], [2, 4, 6]),
    ],
)
def test_layers_are_numbered_as_the_class_does(architecture, ours, theirs):
    assert sglang_layer_ids(architecture, ours, "EAGLE3", family_of(architecture)) == theirs


@pytest.mark.parametrize(
    ("architecture", "layers", "key"),
    [
        ("DeepseekV3ForCausalLM", [1, 4, 6], "extraction.layers"),
        ("LlamaForCausalLM", [0, 4, 6], "extraction.layers"),
        ("MysteryForCausalLM", [2, 4, 6], "target.model"),
    ],
)
def test_what_cannot_be_mapped_is_refused(architecture, layers, key):
    with pytest.raises(RecipeError, match=f"^{key}:"):
        sglang_layer_ids(architecture, layers, "EAGLE3", family_of(architecture))
