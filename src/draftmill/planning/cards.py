"""The GPUs that `plan` can scale its rates to, with their makers' figures."""

from dataclasses import dataclass

from draftmill.errors import RecipeError
from draftmill.runtime.gpus import list_gpus


@dataclass(frozen=True)
class Card:
    name: str
    terabytes_per_second: float
    """Its memory's bandwidth bounds generation."""
    teraflops: float
    """Its dense bf16 products bound extraction and training."""

    def speed_at(self, stage: str) -> float:
        """Gives its speed as a multiple of the reference's. No card matters to the other stages."""
        if stage == "generate":
            return self.terabytes_per_second / REFERENCE.terabytes_per_second
        return self.teraflops / REFERENCE.teraflops if stage in ("extract", "train") else 1


REFERENCE = Card("H200", 4.8, 989)
CARDS = (
    REFERENCE,
    Card("H100", 3.35, 989),
    Card("B200", 8, 2250),
    Card("A100", 2, 312),
    Card("RTX PRO 6000", 1.6, 500),
    Card("L40S", 0.864, 362),
)


def card_named(name: str) -> Card:
    if card := recognised(name):
        return card
    raise RecipeError(f"gpu: {name:.64} is none of {', '.join(card.name for card in CARDS)}")


def card_of_this_host() -> Card:
    """Takes a card that is not known, or a host with none, for the one that the benchmarks ran on."""
    return next((card for gpu in list_gpus() if (card := recognised(gpu.name))), REFERENCE)


def recognised(name: str) -> Card | None:
    letters = "".join(filter(str.isalnum, name.upper()))
    return next((card for card in CARDS if card.name.replace(" ", "") in letters), None)
