from dataclasses import replace

import pytest

from draftmill.errors import RecipeError
from tests.support.eagle3 import MLA
from tests.support.models import target_of
from tests.support.training import planned


@pytest.fixture
def heads(tiny_model):
    """The tiny target has 4 heads and 2 KV heads."""

    def heads(hidden_size, tokens=1000, **keys):
        target = target_of(tiny_model)
        shape = replace(target.shape, hidden_size=hidden_size, mla=MLA)
        config = planned("eagle3", replace(target, shape=shape), **keys).for_data(tokens).config
        assert config.head_dim == shape.head_dim
        return config.num_heads, config.num_kv_heads

    return heads


def test_by_default_only_a_drafter_with_little_data_and_lookup_heads_is_widened(heads):
    assert heads(64) == (8, 4)
    assert (
        heads(2048, 10**8)
        == heads(32)
        == heads(68)
        == heads(64, initialisation="head")
        == heads(64, attention="mla")
        == (4, 2)
    )


def test_the_recipes_width_holds_at_any_size(heads):
    assert (heads(64, attention_width=1), heads(2048, attention_width=4)) == ((4, 2), (16, 8))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"attention_width": 3}, "12 heads.* 64"), ({"attention_width": 2, "attention": "mla"}, "an MLA drafter")],
)
def test_a_width_that_cant_be_served_is_refused(heads, keys, cause):
    with pytest.raises(RecipeError, match=f"training.attention_width: .*{cause}"):
        heads(64, **keys)
