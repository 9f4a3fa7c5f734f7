"""FP8's loss curve beside bf16's, from the same first weights and on the same batches. See docs/benchmarks.md.

The task can be learnt but not by heart: a made-up target whose next token depends on the last two, sampled afresh for
each step. The earlier of the two reaches the drafter only through the aux states, or its own.
"""

import argparse
import statistics

import torch
from shapes import DEVICE, config_of, frozen_weights, new_trainer, normal

from draftmill.drafters.eagle3.batch import pack
from draftmill.store.states import SampleStates

SAMPLES, TOKENS, PROMPT, USED_TOKENS = 32, 128, 16, 2048


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    config = config_of(options.shape)
    torch.manual_seed(0)
    embedding, head = frozen_weights(config)
    used = min(USED_TOKENS, config.draft_vocab_size)
    # Sharp enough to predict, and only the first tokens are likely.
    head *= 4 / (0.02 * config.hidden_size**0.5)
    head[used:] *= 0.1
    of_last, of_earlier = (normal(used, config.hidden_size) * 0.5**0.5 for _ in range(2))
    aux_of = normal(used, 3 * config.hidden_size)
    aux_of[:, ::509] *= 30  # Real states have a few huge channels.

    ids = torch.randint(used, (options.steps * SAMPLES, TOKENS), device=DEVICE)
    last_logits, earlier_logits = ((table @ head[:used].T).float() for table in (of_last, of_earlier))
    for t in range(2, TOKENS):
        ids[:, t] = (last_logits[ids[:, t - 1]] + earlier_logits[ids[:, t - 2]]).softmax(-1).multinomial(1)[:, 0]

    trainers = []
    for fp8 in (False, True):
        torch.manual_seed(1)
        trainers.append(new_trainer(config, head, options.steps, fp8=fp8))
    print("steps      bf16     FP8")
    tenth = options.steps // 10
    for step, rows in enumerate(ids.split(SAMPLES), start=1):
        aux, final = (
            aux_of[rows[:, :-1]].cpu(),
            (of_last[rows[:, PROMPT - 1 : -1]] + of_earlier[rows[:, PROMPT - 2 : -2]]).cpu(),
        )
        samples = [SampleStates("", PROMPT, *sample) for sample in zip(rows.cpu(), aux, final, strict=True)]
        batch = pack(samples, embedding, DEVICE)
        for trainer in trainers:
            trainer.step([batch], len(batch.supervised))
        if step % tenth == 0:
            wide, narrow = (statistics.fmean(trainer.history["loss"][-tenth:]) for trainer in trainers)
            print(f"{step - tenth + 1:3}-{step:3} {wide:7.3f} {narrow:7.3f} {narrow / wide - 1:+.2%}", flush=True)

    wide, narrow = (torch.tensor(trainer.history["loss"]) for trainer in trainers)
    print(f"the largest gap at any one step is {(narrow / wide - 1).abs().max():.2%}")


if __name__ == "__main__":
    main()
