"""Choosing the epoch to keep, by τ on samples that are neither trained on nor reported."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from draftmill.drafters.family import Trainable
from draftmill.runtime.devices import rank_and_ranks
from draftmill.runtime.grouping import group_within
from draftmill.store.states import SampleStates

DRAFT_LENGTH = 3
_BATCH_TOKENS = 4096


class BestEpoch:
    """Tracks τ by epoch. All ranks come to the same decisions, and only the first keeps the best weights."""

    def __init__(self, samples: Sequence[SampleStates], patience: int, draft_length: int = DRAFT_LENGTH) -> None:
        self._samples, self._patience, self._draft_length = samples, patience, draft_length
        self.taus: dict[int, float] = {}
        """These are kept by the number of epochs done."""
        self.best_weights: dict[str, Tensor] | None = None

    @property
    def best_epoch(self) -> int | None:
        """Gives the epoch with the highest τ. The latest wins a tie."""
        return max(self.taus, key=lambda epoch: (self.taus[epoch], epoch), default=None)

    @property
    def stalled_after(self) -> int | None:
        """Gives the first epoch after which `patience` in a row had been no better than an earlier one.

        A warm start's own τ is left aside: a new optimizer often loses some of it before it gains.
        """
        taus = [tau for epoch, tau in self.taus.items() if epoch]
        for done in range(self._patience + 1, len(taus) + 1):
            if max(taus[done - self._patience : done]) <= max(taus[: done - self._patience]):
                return done
        return None

    def measure(self, epoch: int, trainable: Trainable[Any]) -> float | None:
        if not self._samples:
            return None
        rank, ranks = rank_and_ranks()
        batches = group_within(self._samples, _BATCH_TOKENS, lambda sample: len(sample.token_ids))[rank::ranks]
        counts = [each for batch in batches for each in trainable.replay(batch, self._draft_length)]
        totals = torch.tensor([sum(c.tokens for c in counts), sum(c.steps for c in counts)])
        totals = totals.to(next(trainable.model.parameters()).device)
        if ranks > 1:
            distributed.all_reduce(totals)
        self.taus[epoch] = int(totals[0]) / int(totals[1])
        if rank == 0 and self.best_epoch == epoch:
            self.best_weights = {name: w.to("cpu", copy=True) for name, w in trainable.model.state_dict().items()}
        return self.taus[epoch]

    def summary(self) -> dict[str, Any]:
        by_epoch = [{"epoch": epoch, "tau": tau} for epoch, tau in self.taus.items()]
        return {"samples": len(self._samples), "by_epoch": by_epoch, "best_epoch": self.best_epoch}

    def state_dict(self) -> dict[str, Any]:
        return {"taus": self.taus, "best_weights": self.best_weights}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.taus = dict(state.get("taus", {}))
        best = state.get("best_weights")
        if best and rank_and_ranks()[0] == 0:
            # As copies, since a view would keep the whole checkpoint.
            self.best_weights = {name: weight.clone() for name, weight in best.items()}
