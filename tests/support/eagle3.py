"""Random drafters and samples, and EAGLE-3 written the plain, slow way."""

from itertools import chain

import torch
from torch.nn import functional as F

from draftmill.drafters.eagle3.batch import pack
from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.store.states import SampleStates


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
        model.midlayer.self_attn.q_proj.weight.mul_(4)
    return model, embedding, head


def random_sample(config, prompt, output, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return SampleStates(
        sample_id=f"sample-{seed}",
        prompt_length=prompt,
        token_ids=torch.randint(config.vocab_size, (prompt + output,), generator=generator),
        aux=torch.randn(prompt + output - 1, 3 * config.hidden_size, generator=generator),
        final=2 * torch.randn(output, config.hidden_size, generator=generator),
    )


def take_step(trainer, batches, all_samples=None):
    """For the trainer of an unchanged `random_drafter`."""
    device, embedding = trainer.model.d2t.device, random_drafter()[1]
    rows = sum(len(sample.final) - 1 for sample in all_samples or chain(*batches))
    trainer.step([pack(samples, embedding, device) for samples in batches], rows)


def plain_logits(model, embedding, sample, steps):
    """Every row through every step, under one explicit mask. Step k gives [N - 1, draft vocabulary].

    It reads the model's weights and calls none of its code.
    """
    config, w = model.config, dict(model.named_parameters())
    rows = len(sample.aux)

    def norm(x, name):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + config.norm_eps) * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T

    def heads(x, name):
        projected = linear(x, f"midlayer.self_attn.{name}").view(rows, -1, config.head_dim)
        return projected.repeat_interleave(config.num_heads // projected.shape[1], dim=1).transpose(0, 1)

    def rope(x, positions):
        frequencies = config.rope["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        angles = positions[:, None] * frequencies
        a, b = x.chunk(2, -1)
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

    aux = sample.aux
    if config.fc_norm:
        aux = torch.cat([norm(part, f"fc_norm.{i}") for i, part in enumerate(aux.chunk(3, -1))], -1)
    h = linear(aux, "fc")
    padded = F.pad(sample.token_ids, (0, steps))
    keys, values, all_logits = [], [], []
    for k in range(steps):
        tokens = embedding[padded[k + 1 : k + 1 + rows]]
        x = torch.cat([norm(tokens, "midlayer.input_layernorm"), norm(h, "midlayer.hidden_norm")], -1)
        positions = torch.arange(rows) + k
        keys.append(rope(heads(x, "k_proj"), positions))
        values.append(heads(x, "v_proj"))
        mask = torch.cat([torch.ones(rows, rows).tril(), *[torch.eye(rows)] * k], 1).bool()
        scores = rope(heads(x, "q_proj"), positions) @ torch.cat(keys, 1).mT / config.head_dim**0.5
        attended = scores.masked_fill(~mask, -torch.inf).softmax(-1) @ torch.cat(values, 1)
        h = h + linear(attended.transpose(0, 1).flatten(1), "midlayer.self_attn.o_proj")
        x = norm(h, "midlayer.post_attention_layernorm")
        gated = F.silu(linear(x, "midlayer.mlp.gate_proj")) * linear(x, "midlayer.mlp.up_proj")
        h = h + linear(gated, "midlayer.mlp.down_proj")
        all_logits.append(linear(norm(h, "norm"), "lm_head"))
        if config.norm_output:
            h = norm(h, "norm")
    return all_logits


def plain_loss(model, embedding, head, samples, steps):
    vocabulary = torch.arange(len(model.d2t)) + model.d2t
    total, supervised = 0, 0
    for sample in samples:
        n, p = len(sample.token_ids), sample.prompt_length
        # teacher[t] is the target's distribution for token t + 1.
        teacher = {p - 1 + i: row for i, row in enumerate((sample.final @ head.T)[:, vocabulary].softmax(-1))}
        for k, logits in enumerate(plain_logits(model, embedding, sample, steps)):
            for t in range(p - 1, n):
                if t + k + 2 < n:
                    total = total - 0.8**k * (teacher[t + k + 1] * logits[t].log_softmax(-1)).sum()
                    supervised += k == 0
    return total / supervised
