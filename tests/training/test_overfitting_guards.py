"""The state loss, the noise, weight decay and the frozen head, from the recipe to the weights."""

import pytest
import torch

from draftmill.errors import RecipeError
from draftmill.target.weights import read_head
from tests.support.models import target_of
from tests.support.training import contents, planned, trained

pytestmark = pytest.mark.slow


def test_each_key_reaches_the_weights(validated):
    def weights(*overrides):
        return contents(trained(validated.stages("training.epochs=1", *overrides)))["model"]

    guarded = weights()
    scale = guarded["lm_head.weight"] / read_head(validated.stages().target)[guarded["t2d"]]
    torch.testing.assert_close(scale, scale.median(0).values.expand_as(scale))
    assert scale.mean() > 2  # The tiny target's last norm has gains from 1 to 8.
    assert not torch.equal(weights("training.train_head=true")["lm_head.weight"], guarded["lm_head.weight"])
    for key in ("state_loss", "state_noise", "weight_decay"):
        assert not torch.equal(weights(f"training.{key}=0")["fc.weight"], guarded["fc.weight"]), key


def test_a_random_head_is_trained_and_not_drawn_to_the_targets_states(tiny_model):
    settings = planned("eagle3", target_of(tiny_model), initialisation="random").settled
    assert (settings.train_head, settings.state_loss) == (True, 0)


def test_a_random_head_is_not_frozen(validated):
    with pytest.raises(RecipeError, match="the head would stay random"):
        trained(validated.stages("training.initialisation=random", "training.train_head=false"))
