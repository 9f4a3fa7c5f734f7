"""Trees and sampling: live against the target, and replayed."""

from collections import Counter

import numpy as np
import pytest
import torch
from transformers import DeepseekV3Config, LlamaConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention, DeepseekV3RotaryEmbedding

from draftmill.drafters import Acceptance, speculate
from draftmill.drafters.eagle3 import formats as sglang_format
from draftmill.drafters.eagle3.batch import pack
from draftmill.drafters.eagle3.drafting import CHAINS, TREES, Eagle3Drafter, replay_rejection, replay_shapes
from draftmill.engines import ExtractionRequest, GenerationRequest, Sampling
from draftmill.engines.embedded import TransformersEngine
from draftmill.engines.sampling import distribution
from draftmill.engines.serving import DraftShape
from draftmill.evaluation.replay import sampler_of
from draftmill.recipe import EngineSettings
from draftmill.target.weights import read_embedding, read_head
from draftmill.training.trainer import Schedule
from tests.support.eagle3 import AS_SPECULATORS, MLA, random_drafter, random_sample, trainer_for
from tests.support.models import TINY, save_tiny_model, target_of

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
PROMPT = [0, 2, 40, 41, 42]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """With four layers, since it runs thousands of times."""
    return target_of(save_tiny_model(tmp_path_factory.mktemp("model"), LlamaConfig(**TINY | {"num_hidden_layers": 4})))


@pytest.fixture(scope="module")
def engine(target):
    return TransformersEngine(target, EngineSettings(), CPU)


def answers(engine, sampling, count, length):
    requests = [GenerationRequest(str(seed), np.array(PROMPT), length, seed) for seed in range(count)]
    outputs = [completion.output_ids for completion in engine.generate([requests], sampling)]
    wanted = [ExtractionRequest(str(n), np.array(PROMPT + ids), len(PROMPT)) for n, ids in enumerate(outputs)]
    return [states for states in engine.extract([wanted], [1, 2, 3]) if len(states.final) > 1]


def drafter_for(target, samples, size, **changes):
    """Untrained, but with so few of the samples' commonest tokens that it is often right."""
    model, _, _ = random_drafter(hidden_size=64, vocab_size=320, draft_vocab_size=size, **changes)
    counts = torch.cat([sample.token_ids[len(PROMPT) + 1 :] for sample in samples]).bincount(minlength=320)
    model.set_vocabulary(counts.topk(size).indices.sort().values)
    return Eagle3Drafter(model, read_embedding(target), CPU)


def run(engine, drafter, length, draft_length, sampler=None, stops=()):
    verifier = engine.verifier(drafter.layers)
    options = {"max_new_tokens": length, "stop_token_ids": stops, "draft_length": draft_length, "sampler": sampler}
    return speculate(verifier, drafter, PROMPT, **options)


@pytest.mark.parametrize("changes", [{}, {"mla": MLA}, AS_SPECULATORS], ids=["llama", "mla", "speculators' options"])
def test_live_trees_give_greedy_output_in_the_steps_that_the_sweep_counts(engine, target, changes):
    (sample,) = answers(engine, Sampling(), 1, 40)
    answer, drafter = sample.token_ids[len(PROMPT) :].tolist(), drafter_for(target, [sample], 6, **changes)
    swept = replay_shapes(drafter, sample, CHAINS + TREES)

    for shape in (DraftShape(3, 1, 4), DraftShape(3, 2, 8), DraftShape(4, 4, 16), DraftShape(6, 4, 32)):
        output, live = run(engine, drafter.drafting(shape), len(answer), shape.draft_tokens - 1)
        assert (output, live.steps) == (answer, swept[shape].steps)
    assert swept[DraftShape(6, 4, 32)].tau > 1.2 * swept[DraftShape(3, 1, 4)].tau


@pytest.mark.parametrize("changes", [{}, {"mla": MLA}, AS_SPECULATORS], ids=["llama", "mla", "speculators' options"])
def test_a_beam_of_one_is_the_unrolls_chain(changes, monkeypatch):
    monkeypatch.setattr("draftmill.drafters.eagle3.drafting._ROWS_AT_ONCE", 50)
    model, embedding, _ = random_drafter(vocab_size=3, draft_vocab_size=2, **changes)
    drafter, sample = Eagle3Drafter(model, embedding, CPU), random_sample(model.config, 9, 300)
    for shape, counts in replay_shapes(drafter, sample, CHAINS).items():
        assert [counts] == drafter.replay([sample], shape.steps)
    assert counts.accepted[2] > 0


def test_mla_under_yarn_is_transformers_deepseek_attention():
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 16}
    model, _, _ = random_drafter(
        mla=MLA, num_kv_heads=4, norm_eps=1e-6, rope=rope | {"mscale": 0.7, "mscale_all_dim": 1.3}
    )
    ours, x, positions = model.midlayer.self_attn, torch.randn(40, 64), torch.arange(40)
    config = DeepseekV3Config.from_dict(sglang_format.layer_config(model.config, "float32") | {"hidden_size": 64})
    config._attn_implementation = "eager"
    theirs = DeepseekV3Attention(config, 0)
    theirs.load_state_dict(ours.state_dict() | {"o_proj.weight": torch.eye(64)})
    mask = torch.full((1, 1, 40, 40), -torch.inf).triu(1)
    expected, _ = theirs(x[None], DeepseekV3RotaryEmbedding(config)(x, positions[None]), mask)

    arguments = torch.zeros(()), model.rope_tables(positions), lambda matrix, rows: matrix(rows)
    heads = ours.queries(ours.q_a_proj(x), *arguments), *ours.keys_and_values(ours.kv_a_proj_with_mqa(x), *arguments)
    attended = torch.nn.functional.scaled_dot_product_attention(*(h.transpose(0, 1) for h in heads), is_causal=True)
    torch.testing.assert_close(attended.transpose(0, 1)[..., :16].flatten(1), expected[0], atol=1e-5, rtol=0)


SAMPLING = Sampling(temperature=0.25, top_p=0.7)


def exact_distribution(engine, length):
    """Of whole outputs."""
    chances = {(): 1.0}
    for _ in range(length):
        before, chances = chances, {}
        for output, chance in before.items():
            (p,) = distribution(engine.verifier(()).logits([*PROMPT, *output], 1)[0], SAMPLING)
            chances |= {(*output, token): chance * p[token].item() for token in p.nonzero().flatten().tolist()}
    return chances


def p_value(outputs, chances):
    """Pearson's test, with the rare outputs in one cell."""
    seen, common = Counter(outputs), [output for output, chance in chances.items() if chance * len(outputs) >= 5]
    observed = torch.tensor([*(seen[output] for output in common), len(outputs) - sum(seen[o] for o in common)])
    expected = len(outputs) * torch.tensor([*(chances[o] for o in common), 1 - sum(chances[o] for o in common)])
    statistic = ((observed - expected) ** 2 / expected.clamp(min=1)).sum()
    assert len(common) >= 8
    return torch.special.gammaincc(torch.tensor(len(common) / 2), statistic / 2).item()


@pytest.mark.parametrize("how", ["sampled chain", "fixed tree", "a wrong rule"])
def test_speculative_sampling_keeps_the_targets_distribution(engine, target, how, monkeypatch):
    if how == "a wrong rule":  # So that the test is seen to have the power to fail.
        monkeypatch.setattr(
            "draftmill.drafters.live_loop._by_rejection",
            lambda p, drafted, q, sampler: [
                *(t if p[i, t] > 0 else int(sampler.draw(p[i : i + 1])) for i, t in enumerate(drafted)),
                int(sampler.draw(p[-1:])),
            ],
        )
    sampler, chances = sampler_of(SAMPLING), exact_distribution(engine, 3)
    drafter = drafter_for(target, answers(engine, SAMPLING, 60, 3), 4)
    drafter = drafter.drafting(DraftShape(2, 2, 3) if how == "fixed tree" else sampler)
    runs = [run(engine, drafter, 3, 2, sampler) for _ in range(500)]
    outputs = [tuple(output) for output, _ in runs]

    assert set(outputs) <= chances.keys()
    assert 0.1 < np.mean([counts.steps == 1 for _, counts in runs]) < 0.9  # Drafts both stand and fall.
    assert p_value(outputs, chances) < 1e-6 if how == "a wrong rule" else p_value(outputs, chances) > 0.01


def test_replays_of_sampled_answers_give_the_live_loops_tau(engine, target):
    samples, sampler = answers(engine, SAMPLING, 250, 5), sampler_of(SAMPLING)
    model = drafter_for(target, samples, 100).weights.model
    chain, head, embedding = CHAINS[1], read_head(target), read_embedding(target)
    trainer, batch = trainer_for(model, head, Schedule(1e-2, 0, 30), 2, CPU), pack(samples, embedding, CPU)
    for _ in range(30):
        trainer.step([batch], len(batch.supervised))
    drafter = Eagle3Drafter(model, embedding, CPU)
    replays = {
        drafter: lambda sample: replay_shapes(drafter, sample, [chain]),
        drafter.drafting(sampler): lambda sample: replay_rejection(drafter, sample, head, sampler),
    }
    for drafting, replay in replays.items():
        live, replayed = Acceptance(2), Acceptance(2)
        for sample in samples:
            live.add(run(engine, drafting, 5, 2, sampler, target.stop_token_ids)[1])
            replayed.add(replay(sample)[chain])
        assert live.tau > 1.15
        assert replayed.tau == pytest.approx(live.tau, rel=0.06)
