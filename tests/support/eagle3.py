"""Random drafters and samples, and EAGLE-3 written the plain, slow way."""

from itertools import chain

import torch
from torch.nn import functional as F

from draftmill.drafters.eagle3.batch import pack
from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.model import Eagle3Model, WorkingWeights, unroll
from draftmill.drafters.eagle3.training import Eagle3Trainable
from draftmill.nn.losses import Objective
from draftmill.store.states import SampleStates
from draftmill.training.trainer import Trainer

MLA = {"q_lora_rank": 24, "kv_lora_rank": 12, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8}
AS_SPECULATORS = {"fc_norm": False, "norm_before_fc": True, "norm_before_residual": True, "window": 7}


def random_drafter(**changes):
    """The model, and the target's embedding and head."""
    fields = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_heads": 4,
        "num_kv_heads": 2,
        "head_dim": 16,
        "vocab_size": 50,
        "draft_vocab_size": 20,
        "context_length": 1024,
        "norm_eps": 1e-5,
        "rope": {"rope_type": "default", "rope_theta": 500.0},
        "layers": [1, 2, 3],
        "fc_norm": True,
        "norm_output": True,
    }
    config = Eagle3Config(**fields | changes)
    torch.manual_seed(0)
    embedding, head = (torch.randn(config.vocab_size, config.hidden_size) * config.hidden_size**-0.5 for _ in range(2))
    model = Eagle3Model(config)
    vocabulary = torch.randperm(config.vocab_size)[: config.draft_vocab_size].sort().values
    model.initialise(vocabulary, head[vocabulary], seed=0)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() == 1:
                weight.uniform_(0.5, 1.5)
        # Sharp attention, so that a wrong key or position changes the result.
        attention = model.midlayer.self_attn
        (attention.q_b_proj if config.mla else attention.q_proj).weight.mul_(4)
    return model, embedding, head


def random_sample(config, prompt, output, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return SampleStates(
        sample_id=f"sample-{seed}",
        prompt_length=prompt,
        token_ids=torch.randint(config.vocab_size, (prompt + output,), generator=generator),
        aux=torch.randn(prompt + output - 1, len(config.layers) * config.hidden_size, generator=generator),
        final=2 * torch.randn(output, config.hidden_size, generator=generator),
    )


def trainer_for(model, head, schedule, unroll_steps, device, optimizer="adamw", weight_decay=0, **options):
    """It has no embedding, so its callers pack the batches."""
    trainable = Eagle3Trainable(model, torch.empty(0), head[model.t2d], unroll_steps, device, **options)
    return Trainer(trainable, schedule, optimizer, weight_decay)


def take_step(trainer, batches, all_samples=None):
    """For the trainer of an unchanged `random_drafter`."""
    device, embedding = trainer.model.d2t.device, random_drafter()[1]
    rows = sum(len(sample.final) - 1 for sample in all_samples or chain(*batches))
    trainer.step([pack(samples, embedding, device) for samples in batches], rows)


@torch.no_grad()
def our_logits(model, embedding, sample, steps):
    """Step k gives the supervised rows that have a label at that step."""
    batch, weights = pack([sample], embedding, torch.device("cpu")), WorkingWeights(model, torch.float32)
    return [weights.head(x)[: len(x) - step] for step, x in enumerate(unroll(weights, batch, steps))]


def assert_same_logits(ours, every_row, sample):
    for step, (own, theirs) in enumerate(zip(ours, every_row, strict=True)):
        assert len(own) > 5
        expected = theirs[sample.prompt_length - 1 : len(sample.token_ids) - 2 - step]
        torch.testing.assert_close(own, expected, atol=1e-4, rtol=0)


def plain_logits(model, embedding, sample, steps):
    return [x @ model.lm_head.weight.T for x in plain_head_inputs(model, embedding, sample, steps)]


def plain_head_inputs(model, embedding, sample, steps):
    """Every row through every step, under one explicit mask. Step k gives [N - 1, hidden].

    It reads the model's weights and calls none of its code.
    """
    config, w = model.config, dict(model.named_parameters())
    rows = len(sample.aux)

    def norm(x, name):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + config.norm_eps) * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T

    def heads(x, name, count=config.num_heads):
        projected = linear(x, f"midlayer.self_attn.{name}").view(rows, count, -1)
        return projected.repeat_interleave(config.num_heads // count, dim=1).transpose(0, 1)

    def rope(x, positions):
        size = x.shape[-1]
        angles = positions[:, None] * config.rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        a, b = (x[..., 0::2], x[..., 1::2]) if config.mla else x.chunk(2, -1)
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

    def llama(x, positions):
        k, v = (heads(x, name, config.num_kv_heads) for name in ("k_proj", "v_proj"))
        return rope(heads(x, "q_proj"), positions), rope(k, positions), v

    def mla(x, positions):
        still, rank, prefix = config.mla["qk_nope_head_dim"], config.mla["kv_lora_rank"], "midlayer.self_attn"
        q = heads(norm(linear(x, f"{prefix}.q_a_proj"), f"{prefix}.q_a_layernorm"), "q_b_proj")
        latent = linear(x, f"{prefix}.kv_a_proj_with_mqa")
        kv = heads(norm(latent[:, :rank], f"{prefix}.kv_a_layernorm"), "kv_b_proj")
        shared = rope(latent[:, rank:], positions).expand(config.num_heads, -1, -1)
        q = torch.cat([q[..., :still], rope(q[..., still:], positions)], -1)
        return q, torch.cat([kv[..., :still], shared], -1), kv[..., still:]

    aux = norm(sample.aux, "input_norm") if config.norm_before_fc else sample.aux
    if config.fc_norm:
        aux = torch.cat([norm(part, f"fc_norm.{i}") for i, part in enumerate(aux.chunk(3, -1))], -1)
    h = linear(aux, "fc")
    padded = F.pad(sample.token_ids, (0, steps))
    keys, values, head_inputs = [], [], []
    for k in range(steps):
        tokens = embedding[padded[k + 1 : k + 1 + rows]]
        x = torch.cat([norm(tokens, "midlayer.input_layernorm"), norm(h, "midlayer.hidden_norm")], -1)
        q, key, value = (mla if config.mla else llama)(x, torch.arange(rows) + k)
        keys.append(key)
        values.append(value)
        causal = torch.ones(rows, rows).tril().triu(1 - (config.window or rows))
        mask = torch.cat([causal, *[torch.eye(rows)] * k], 1).bool()
        scores = q @ torch.cat(keys, 1).mT / q.shape[-1] ** 0.5
        attended = scores.masked_fill(~mask, -torch.inf).softmax(-1) @ torch.cat(values, 1)
        if config.norm_before_residual:
            h = norm(h, "midlayer.hidden_norm")
        h = h + linear(attended.transpose(0, 1).flatten(1), "midlayer.self_attn.o_proj")
        x = norm(h, "midlayer.post_attention_layernorm")
        gated = F.silu(linear(x, "midlayer.mlp.gate_proj")) * linear(x, "midlayer.mlp.up_proj")
        h = h + linear(gated, "midlayer.mlp.down_proj")
        head_inputs.append(norm(h, "norm"))
        if config.norm_output:
            h = norm(h, "norm")
    return head_inputs


def plain_objective(loss, p, logits):
    acceptance = torch.minimum(p, logits.softmax(-1)).sum()
    blend = (-3 * acceptance.detach()).exp()
    return {
        "cross_entropy": -(p * logits.log_softmax(-1)).sum(),
        "lk_log": -acceptance.log(),
        "lk_hybrid": blend * F.kl_div(logits.log_softmax(-1), p, reduction="sum") + (1 - blend) * (1 - acceptance),
    }[loss]


def plain_loss(model, embedding, head, samples, steps, objective=Objective(), state_loss=None, logit_cap=None):
    vocabulary = torch.arange(len(model.d2t)) + model.d2t
    total, supervised = 0, 0
    for sample in samples:
        n, p = len(sample.token_ids), sample.prompt_length
        # teacher[t] is the target's distribution for token t + 1.
        scores = sample.final @ head.T
        scores = logit_cap * torch.tanh(scores / logit_cap) if logit_cap else scores
        teacher = dict(enumerate((scores / objective.teacher_temperature)[:, vocabulary].softmax(-1), p - 1))
        for k, x in enumerate(plain_head_inputs(model, embedding, sample, steps)):
            logits = x @ model.lm_head.weight.T
            for t in range(p - 1, n):
                if t + k + 2 < n:
                    total = total + 0.8**k * plain_objective(objective.loss, teacher[t + k + 1], logits[t])
                    if state_loss:
                        gap = x[t] * state_loss.scale - sample.final[t + k + 1 - (p - 1)]
                        total = total + 0.8**k * gap @ state_loss.metric @ gap
                    supervised += k == 0
    return total / supervised
