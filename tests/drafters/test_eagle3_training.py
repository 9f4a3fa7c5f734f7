"""The lean step against the plain one."""

import copy

import pytest
import torch

from draftmill.drafters.eagle3.batch import at_step, pack
from draftmill.drafters.eagle3.initialise import most_frequent_tokens
from draftmill.drafters.eagle3.training import with_noise
from draftmill.errors import TrainingError
from draftmill.nn import fp8
from draftmill.nn.losses import LOSSES, Objective, StateLoss
from draftmill.runtime.devices import default_device
from draftmill.store.states import SampleStates
from draftmill.training.muon import Muon, by_eigenvalues, by_gram_matrices, by_products
from draftmill.training.trainer import Schedule
from tests.support.eagle3 import AS_SPECULATORS, MLA, plain_loss, random_drafter, random_sample, take_step, trainer_for

CPU = torch.device("cpu")
# A one-token prompt, outputs shorter than the unroll, and one longer than a block of queries.
LENGTHS = [(5, 9), (1, 6), (7, 2), (3, 3), (20, 300)]


@pytest.fixture(autouse=True)
def nothing_compiled():
    """Each shape of model is compiled for, and torch gives up after eight."""
    torch.compiler.reset()


def ragged_samples(config):
    return [random_sample(config, prompt, output, seed) for seed, (prompt, output) in enumerate(LENGTHS)]


def new_trainer(model, head, steps=3, device=CPU, fp8=False, total_steps=30, **options):
    return trainer_for(model, head, Schedule(1e-2, 0.1, total_steps), steps, device, fp8=fp8, **options)


def assert_same_loss_and_gradients(changes, steps, device, tolerance, fp8=False, **scoring):
    plain, embedding, head = random_drafter(**changes)
    lean, samples = copy.deepcopy(plain), ragged_samples(plain.config)
    expected = plain_loss(plain, embedding, head, samples, steps, **scoring)
    expected.backward()
    batch = pack(samples, embedding, device)
    trainer = new_trainer(lean, head, steps, device, fp8, **scoring)
    actual, _ = trainer.compute_gradients([batch], len(batch.supervised))

    assert actual.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    for (name, ours), theirs in zip(lean.named_parameters(), plain.parameters(), strict=True):
        assert (ours.grad.cpu() - theirs.grad).norm() < tolerance * theirs.grad.norm(), name


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize(
    "changes", [{}, {"fc_norm": False, "norm_output": False}, {"num_kv_heads": 4}, {"num_kv_heads": 1}], ids=str
)
def test_loss_and_gradients_equal_the_plain_implementation(changes, steps):
    assert_same_loss_and_gradients(changes, steps, CPU, tolerance=2e-5)


@pytest.mark.parametrize(
    "changes",
    [{"mla": MLA}, {"mla": MLA, "head_dim": 32}, AS_SPECULATORS],
    ids=["mla", "mla with wide values", "speculators' options"],
)
def test_so_they_do_for_other_kinds_of_drafter(changes):
    assert_same_loss_and_gradients(changes, 3, CPU, tolerance=2e-5)


@pytest.mark.parametrize("loss", list(LOSSES))
def test_so_they_do_for_each_loss_with_a_sharper_teacher(loss):
    assert_same_loss_and_gradients({}, 2, CPU, tolerance=2e-4, objective=Objective(loss, 0.7))


def test_so_they_do_for_a_target_that_caps_its_logits():
    assert_same_loss_and_gradients({}, 2, CPU, tolerance=2e-4, objective=Objective("cross_entropy", 0.7), logit_cap=1.5)


def test_so_they_do_with_the_state_loss(monkeypatch):
    monkeypatch.setattr("draftmill.drafters.eagle3.training.CHUNK_ROWS", 100)
    root = torch.randn(32, 32, generator=torch.Generator().manual_seed(0)) / 32
    assert_same_loss_and_gradients({}, 3, CPU, tolerance=2e-5, state_loss=StateLoss(root @ root.T, 1 + 9 * root[0]))


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_frozen_head_stays_as_it_is_and_only_the_layers_matrices_decay(optimizer):
    def after_a_step(weight_decay):
        model, _, head = random_drafter()
        model.lm_head.requires_grad_(False)
        trainer = new_trainer(model, head, optimizer=optimizer, weight_decay=weight_decay)
        take_step(trainer, [ragged_samples(model.config)])
        assert not model.lm_head.weight.grad.any()
        return dict(model.named_parameters()), trainer.history["learning_rate"][0]

    (plain, rate), (decayed, _) = after_a_step(0), after_a_step(2)
    shrinking = 2 * rate * (4 if optimizer == "muon" else 1)
    for name, start in random_drafter()[0].named_parameters():
        is_head = name == "lm_head.weight"
        assert torch.equal(decayed[name], start) == is_head, name
        torch.testing.assert_close(plain[name] - decayed[name], start * shrinking * (start.dim() == 2 and not is_head))


@pytest.mark.parametrize("shape", [(24, 40), (40, 24), (32, 32)])
def test_muon_steps_as_torchs_does_within_its_bf16_error(shape):
    generator = torch.Generator().manual_seed(0)
    ours, theirs = (torch.zeros(shape, requires_grad=True) for _ in range(2))
    optimizers = Muon([ours]), torch.optim.Muon([theirs], weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for gradient in torch.randn(3, *shape, generator=generator):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.1
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


@pytest.mark.parametrize("rank", [0, 3, 24])
def test_the_cpus_and_the_gpus_ways_to_orthogonalize_agree(rank, monkeypatch):
    monkeypatch.setattr("draftmill.training.muon._BLOCK_ROWS", 10)
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(24, rank, generator=generator) @ torch.randn(rank, 40, generator=generator)
    x /= x.norm().clamp(min=1)
    torch.testing.assert_close(by_eigenvalues(x), by_products(x), atol=1e-3, rtol=0)
    torch.testing.assert_close(by_eigenvalues(x), by_gram_matrices(x), atol=1e-3, rtol=0)


def test_so_they_do_with_the_head_in_chunks(monkeypatch):
    monkeypatch.setattr("draftmill.drafters.eagle3.training.CHUNK_ROWS", 100)
    assert_same_loss_and_gradients({}, 4, CPU, tolerance=2e-5)


@pytest.mark.parametrize("draft_vocab_size", [32, 20], ids=["aligned", "with a head that stays wide"])
def test_in_fp8_they_are_within_its_error(draft_vocab_size):
    assert_same_loss_and_gradients({"draft_vocab_size": draft_vocab_size}, 4, default_device(), 0.25, fp8=True)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 130, 256])
def test_the_gpu_casts_to_fp8_as_the_cpu_does(rows):
    x = torch.randn(rows, 272, generator=torch.Generator().manual_seed(0)).bfloat16()
    for ours, expected in zip(fp8.quantize(x.cuda(), fp8.VALUES), fp8.quantize(x.float(), fp8.VALUES), strict=True):
        assert (ours.data.cpu().float() != expected.data.float()).float().mean() < 0.01


@pytest.mark.gpu
def test_other_lengths_compile_nothing_more():
    model, _, head = random_drafter()
    trainer = new_trainer(model, head, 4, default_device())
    take_step(trainer, [ragged_samples(model.config)])
    with torch.compiler.set_stance("fail_on_recompile"):
        for prompt, output in [(1, 2), (1, 17), (33, 33), (900, 5), (7, 5000)]:
            take_step(trainer, [[random_sample(model.config, prompt, output)]])
    assert (trainer.steps_done, trainer.steps_skipped) == (6, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "changes",
    [
        {"head_dim": 64},
        {"head_dim": 128, "num_kv_heads": 4},
        {"head_dim": 12},
        {"head_dim": 128, "mla": MLA | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}},
    ],
    ids=str,
)
def test_on_a_gpu_they_equal_it_within_bf16_error(changes):
    assert_same_loss_and_gradients(changes, 4, torch.device("cuda"), tolerance=0.05)


def test_the_shift_on_a_worked_example():
    # Prompt 10 11 12, output 13 14 15. Each state holds the position of its token.
    sample = SampleStates("s", 3, torch.arange(10, 16), torch.arange(5.0)[:, None], torch.arange(2.0, 5)[:, None])
    batch = pack([sample], torch.arange(16.0)[:, None], CPU)

    assert batch.aux.flatten().tolist() == batch.positions.tolist() == [0, 1, 2, 3]
    assert batch.embedded.flatten().tolist() == [11, 12, 13, 14]
    # Serving's first draft has the state of 12 and the token 13, and must guess 14.
    assert batch.supervised.tolist() == [2, 3]
    assert batch.labels.tolist() == [14, 15]
    assert batch.teacher_states.flatten().tolist() == [3, 4]
    assert batch.steps_left.tolist() == [2, 1]
    assert at_step(batch.labels, 1)[0] == 15


def test_a_sample_with_nothing_to_supervise_is_refused():
    model, embedding, _ = random_drafter()
    with pytest.raises(ValueError, match="2 output tokens"):
        pack([random_sample(model.config, 4, 1)], embedding, CPU)


def trainer_and_samples():
    model, _, head = random_drafter()
    return new_trainer(model, head), ragged_samples(model.config)[:4]


def test_accumulating_uneven_batches_equals_one_batch():
    (whole, samples), (split, _) = trainer_and_samples(), trainer_and_samples()
    for _ in range(3):
        take_step(whole, [samples])
        take_step(split, [samples[:1], samples[1:]])
    for series in ("loss", "gradient_norm", "accuracy"):
        assert split.history[series] == pytest.approx(whole.history[series], rel=1e-4)


def test_noise_has_each_channels_size_changes_with_the_step_and_does_not_depend_on_batching():
    model, embedding, _ = random_drafter()
    samples, sizes = ragged_samples(model.config), torch.arange(96) / 10
    batch = pack(samples, embedding, CPU)
    noisy = with_noise(batch, sizes, step=7).aux
    torch.testing.assert_close((noisy - batch.aux).std(0), sizes, rtol=0.2, atol=0)
    assert torch.equal(noisy, torch.cat([with_noise(pack([each], embedding, CPU), sizes, 7).aux for each in samples]))
    assert not torch.equal(noisy, with_noise(batch, sizes, step=8).aux)


def test_training_lowers_the_loss():
    trainer, samples = trainer_and_samples()
    for _ in range(30):
        take_step(trainer, [samples])
    assert trainer.history["loss"][-1] < 0.75 * trainer.history["loss"][0]


def test_a_step_that_is_not_finite_is_skipped_and_ten_in_a_row_stop_the_training():
    trainer, samples = trainer_and_samples()
    poisoned = copy.deepcopy(samples)
    poisoned[0].aux[2, 0] = torch.nan
    take_step(trainer, [poisoned])
    take_step(trainer, [samples])
    before = copy.deepcopy(trainer.model.state_dict())
    for _ in range(9):
        take_step(trainer, [poisoned])
    with pytest.raises(TrainingError, match="not finite in 10 steps in a row, up to step 12"):
        take_step(trainer, [poisoned])
    assert trainer.steps_skipped == 11
    torch.testing.assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)


def test_the_schedule_warms_up_and_decays_and_no_step_is_wasted():
    rates = [Schedule(1.0, 0.2, 10).learning_rate(step) for step in range(10)]
    assert rates[:3] == [0.5, 1.0, 1.0]
    assert rates[2:] == sorted(rates[2:], reverse=True)
    assert 0 < rates[-1] < 0.05
    assert Schedule(1.0, 0.5, 1).learning_rate(0) == 1.0


def test_the_vocabulary_is_the_commonest_tokens_filled_up_with_low_ids():
    outputs = [[9, 9, 7, 9], [7, 30]]
    assert most_frequent_tokens(outputs, 40, 2).tolist() == [7, 9]
    assert most_frequent_tokens(outputs, 40, 5).tolist() == [0, 1, 7, 9, 30]


@pytest.mark.parametrize(("steps", "changes"), [(3, {}), (4, {}), (4, {"mla": MLA}), (4, AS_SPECULATORS)])
@pytest.mark.parametrize("long_context", [0, 1])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sampled_unrolls_average_to_the_whole_one(steps, changes, long_context, device, monkeypatch):
    monkeypatch.setattr("draftmill.nn.long_context.digest", lambda *_: "1")  # Every step gets the same positions.
    root = torch.randn(32, 32, generator=torch.Generator().manual_seed(0)) / 32

    def loss_and_gradients(step, **options):
        model, embedding, head = random_drafter(**changes)
        options |= {"long_context": long_context, "state_loss": StateLoss(root @ root.T, 1 + 9 * root[0])}
        trainable = new_trainer(model, head, steps, torch.device(device), **options).trainable
        gradients = trainable.allocate_gradients()
        batch = pack(ragged_samples(model.config), embedding, torch.device(device))
        return torch.cat([trainable.add_gradients([batch], len(batch.supervised), step)[:1], gradients])

    whole = loss_and_gradients(0)
    sampled = torch.stack([loss_and_gradients(step, sampled_unroll=True) for step in range(steps - 1)])
    tolerance = 1e-5 if device == "cpu" else 3e-2
    assert (sampled.mean(0) - whole)[0].abs() < tolerance * whole[0]
    assert (sampled.mean(0) - whole)[1:].norm() < tolerance * whole[1:].norm() < (sampled[0] - whole)[1:].norm()
