import pytest
import torch

from draftmill.drafters.eagle3.initialise import aux_spread, start_fusion, state_metric
from draftmill.drafters.eagle3.model import Layer, WorkingWeights
from draftmill.store.states import SampleStates
from tests.support.eagle3 import random_drafter, random_sample

CPU = torch.device("cpu")


def with_loud_channels(seed, rows=2000):
    """Of each aux state's 32 channels, the last 10 give the next final state. The others are louder, and are noise."""
    aux = torch.randn(rows + 1, 3, 32, generator=torch.Generator().manual_seed(seed))
    mixing = torch.randn(30, 32, generator=torch.Generator().manual_seed(99))
    final = 5 + aux[..., 22:].flatten(1).roll(1, 0) @ mixing
    aux[..., :22] *= 10
    return SampleStates(str(seed), 1, torch.zeros(rows + 2), aux.flatten(1), final)


def test_by_the_metric_a_huge_channel_counts_as_any_other_and_the_mean_scores_one():
    final = 7 + torch.randn(4000, 8, generator=torch.Generator().manual_seed(0)) * torch.tensor([6.0] + [1] * 7)
    samples = [SampleStates("", 1, torch.zeros(2), torch.zeros(1), rows) for rows in final.split(900)]
    metric, gaps = state_metric(samples, CPU), final - final.mean(0)
    by_channel = (gaps @ metric * gaps).mean(0)
    assert by_channel.sum() == pytest.approx(1, abs=1e-3)
    assert by_channel.max() < 1.1 * by_channel.min()


@pytest.mark.parametrize("fc_norm", [True, False])
@torch.no_grad()
def test_the_fitted_fusion_passes_on_what_predicts_the_next_state_of_new_samples(fc_norm):
    model, unseen = random_drafter(fc_norm=fc_norm)[0], with_loud_channels(9)

    def fused_and_unexplained():
        fused, wanted = Layer(WorkingWeights(model, torch.float32)).fuse(unseen.aux[:-1]), unseen.final[1:] - 5
        return fused, (fused @ torch.linalg.lstsq(fused, wanted).solution - wanted).var() / wanted.var()

    assert fused_and_unexplained()[1] > 0.8
    samples = [with_loud_channels(seed) for seed in range(3)]
    start_fusion(model, samples, state_metric(samples, CPU), CPU)
    fused, unexplained = fused_and_unexplained()
    assert unexplained < 0.1
    assert fused.square().mean() == pytest.approx(1, abs=0.1)


def test_the_spread_leaves_out_the_prompts_huge_states():
    samples = [random_sample(random_drafter()[0].config, 4, 30, seed) for seed in range(3)]
    for sample in samples:
        sample.aux[0] = 1e4
    expected = torch.cat([sample.aux[3:-1] for sample in samples]).std(0, correction=0)
    torch.testing.assert_close(aux_spread(samples, CPU), expected)


def test_too_few_rows_leave_the_fusion_as_it_was():
    model = random_drafter()[0]
    samples = [random_sample(model.config, 5, 40)]
    start_fusion(model, samples, state_metric(samples, CPU), CPU)
    assert torch.equal(model.fc.weight, random_drafter()[0].fc.weight)


@pytest.mark.parametrize("value", [0.0, 3.0])
def test_states_that_never_vary_give_finite_weights(value):
    model = random_drafter()[0]
    samples = [SampleStates("", 1, torch.zeros(201), torch.full((200, 96), value), torch.full((200, 32), value))]
    start_fusion(model, samples, metric := state_metric(samples, CPU), CPU)
    assert all(weight.isfinite().all() for weight in (metric, *model.parameters()))
