"""The keys of `training`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from draftmill.recipe.base import MAX_SEED, Settings, as_list
from draftmill.recipe.datasets import checked_source

Loss = Literal["cross_entropy", "lk_log", "lk_hybrid", "l1_blend"]


class TrainingSettings(Settings):
    """How drafters are trained."""

    init: str | None = Field(None, min_length=1)
    """A saved drafter to start from: a folder, or a hub id with an optional @revision."""
    attention: Literal["llama", "mla"] | None = None
    """EAGLE-3's attention, by default Llama's. `mla` needs a target that has it."""
    attention_width: int | None = Field(None, ge=1, le=8)
    """A new EAGLE-3 drafter has this many times the target's attention heads and KV heads."""
    initialisation: Literal["lookup", "head", "random"] = "lookup"
    """The first weights of a new drafter.

    `head` takes the head from the target, and `lookup` also fits some attention.
    """
    epochs: int | None = Field(None, ge=0, le=10_000)
    """The most passes over the samples. 0 takes `init` as it is."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """The optimizer of the layer's matrices. The norms and the head always have AdamW."""
    loss: Loss | None = None
    """The loss against the target's distribution. `l1_blend` is DSpark's own, and only block drafters have it."""
    teacher_temperature: float = Field(1, ge=0.01, le=10)
    """Below 1, the drafter learns a sharper distribution than the target's."""
    state_loss: float | None = Field(None, ge=0, le=100)
    """The weight of a second loss, which draws the head's input towards the target's final state."""
    state_noise: float | None = Field(None, ge=0, le=10)
    """Noise on the aux states in training, as a share of each channel's standard deviation."""
    train_head: bool | None = None
    """Trains EAGLE-3's head, which otherwise stays as it starts."""
    weight_decay: float | None = Field(None, ge=0, le=10)
    """The decay of the layer's matrices."""
    learning_rate: float | None = Field(None, gt=0)
    """The peak, between a linear warm-up and a cosine decay."""
    warmup: float = Field(0.05, ge=0, lt=1)
    """The share of steps that warm up."""
    batch_tokens: int | None = Field(None, ge=1)
    """Tokens in a packed batch. A longer sample gets a batch of its own, and is never cut."""
    accumulation: int | None = Field(None, ge=1, le=4096)
    """Batches in one optimizer step, over all processes. Make it a multiple of their number."""
    long_context: float | None = Field(None, ge=0, le=1)
    """The share of batches that are read as one long conversation, so that the drafter holds up in long contexts."""
    unroll_steps: int = Field(4, ge=1, le=16)
    """How many tokens ahead EAGLE-3 drafts in training."""
    sampled_unroll: bool | None = None
    """Drafts further than one token only from some rows: with 4 steps, from a third, which halves a step's work."""
    draft_vocab_size: int | None = Field(None, ge=2)
    """How many of the most frequent output tokens EAGLE-3 can draft."""
    fc_norm: bool = True
    """Normalises each aux state before they are fused, as in EAGLE 3.1."""
    norm_output: bool = True
    """Feeds the normed state to the next step, as in EAGLE 3.1."""
    depth: int | None = Field(None, ge=1, le=16)
    """A new block drafter's decoder layers."""
    kv_heads: int | None = Field(None, ge=1)
    """A new block drafter's KV heads. Their number must divide that of the target's attention heads."""
    block_drafts: int | None = Field(None, ge=1, le=16)
    """The tokens that a new block drafter learns to draft in one pass. By default they are 7."""
    anchors: int | None = Field(None, ge=1)
    """The most blocks that a block drafter learns from in one sample, in each epoch."""
    draft_weights: Literal["acceptance", "decay"] = "acceptance"
    """Whether a block's drafts count by the tokens that they are expected to add, or by a fixed decay."""
    share: float = Field(1, gt=0, le=1)
    """Trains on this share of the training samples. A larger share holds all of a smaller one.

    Samples that `init` was trained on come last, and fewer held-out ones may then be replayed.
    """
    held_out: float | None = Field(None, gt=0, lt=1)
    """The share of conversations that is kept for evaluation."""
    validation: float | None = Field(None, ge=0, lt=1)
    """The largest share of conversations that is kept out of training to choose the best epoch.

    By default it is half of `held_out`. 0 keeps the last epoch.
    """
    patience: int = Field(2, ge=1)
    """After this many epochs that are no better than an earlier one, the rate falls to 0 over one last epoch."""
    keep_cut_off: bool = True
    """Uses answers that reached `generation.max_new_tokens`."""
    exclude: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    """Benchmark files. A prompt that overlaps one of theirs is neither trained on nor held out."""
    seed: int = Field(0, ge=0, le=MAX_SEED)
    """Decides the first weights and the order of samples."""
    checkpoint_minutes: float = Field(15, ge=0)
    """Time between checkpoints. The end of an epoch gets one too, unless writing it would slow the training."""
    cache: str | None = Field(None, min_length=1)
    """The folder on each host that keeps shards from S3 for later epochs.

    By default it is `~/.cache/draftmill/shards`.
    """
    cache_gb: float = Field(100, ge=0)
    """The most that the cache holds. 0 turns it off."""
    fp8: bool | None = None
    """Multiplies matrices in FP8, on GPUs from Ada and Hopper on. As a default, it leaves older GPUs in bf16."""
    processes: int = Field(1, ge=1, le=64)
    """Processes on each host, one for each GPU."""
    hosts: Annotated[tuple[Annotated[str, Field(pattern=r"^\w[\w.@:-]*$")], ...], BeforeValidator(as_list)] = ()
    """Other hosts that train too, as ssh names them. By default they are the nodes of a Slurm allocation."""
    ssh: tuple[str, ...] = Field(("ssh", "-oBatchMode=yes", "-oServerAliveInterval=15"), min_length=1)
    """The command that reaches those hosts."""
    address: str | None = None
    """This host, as they reach it. By default it is its name."""
    wandb_project: str | None = None
    """Also sends the metrics to this Weights & Biases project."""

    @property
    def ranks(self) -> int:
        return self.processes * (1 + len(self.hosts))

    @property
    def may_choose_epoch(self) -> bool:
        """It does if enough samples can be kept for validation."""
        return self.epochs != 0 and self.validation != 0

    @field_validator("exclude")
    @classmethod
    def _known_schemes(cls, sources: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(checked_source, sources))

    @field_validator("epochs")
    @classmethod
    def _something_to_export(cls, epochs: int | None, info: ValidationInfo) -> int | None:
        if epochs == 0 and not info.data.get("init"):
            raise ValueError("without training.init, give 1 or more")
        return epochs


class SettledTraining(TrainingSettings):
    """The same keys, with those filled in that the recipe leaves to the amount of data."""

    epochs: int
    loss: Loss
    state_loss: float
    state_noise: float
    train_head: bool
    weight_decay: float
    learning_rate: float
    batch_tokens: int
    accumulation: int
    long_context: float
    options: Any = None
    """An instance of the family's `options_type`, if it has one."""
