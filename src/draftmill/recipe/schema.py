"""Every key of a recipe. A key that defaults to None takes a value that suits the target's size."""

import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from draftmill.errors import RecipeError
from draftmill.recipe.base import MAX_SEED, Settings, as_list
from draftmill.recipe.datasets import DatasetSettings
from draftmill.recipe.drafters import DrafterSettings, Layers, TrainedDrafter, fill_in, parse_entries
from draftmill.recipe.flags import hide_secrets, reserved_flag, tensor_parallel_groups
from draftmill.recipe.requirements import RequirementSettings
from draftmill.recipe.training import TrainingSettings
from draftmill.registry import DEFAULT_FAMILY, MTP, NGRAM
from draftmill.runtime.hashing import digest
from draftmill.stage_names import StageName, reaches

MIN_WEIGHT = 1e-6
MOST_CONCURRENCY = 4096


def _folder_or_s3(place: str) -> str:
    if "://" in place and not re.fullmatch(r"s3://[\w.-]+(/[^?@]*)?", place):
        raise ValueError("use a folder or s3://bucket/prefix; S3 credentials come from the environment")
    return place


class TargetSettings(Settings):
    """The model that the drafter will speed up."""

    model: str = Field(min_length=1)
    """A Hugging Face model id, or a folder. It may be a PEFT adapter."""
    base_model: str | None = None
    """The model that an adapter is applied to, in place of the one that lies beside it or that its config names."""
    revision: str | None = None
    """A branch, tag or commit on the hub, by default `main`. Each run resolves it to a commit."""
    trust_remote_code: bool = False
    """Lets Python code that ships with the model run."""
    profile: (
        Literal["kimi-k2.5", "qwen3", "llama3", "llama4", "gpt-oss", "glm", "minimax-m2", "gemma4", "generic"] | None
    ) = None
    """The tokens that end a turn and mark up an answer. By default they are recognised by what the template writes."""
    chat_template: str | None = None
    """A Jinja file to use in place of the model's own chat template."""
    layer_numbering: Literal["outputs", "inputs"] | None = None
    """For a class that draftmill doesn't know: whether SGLang's layer id i is the output or the input of layer i."""
    thinking: bool | None = None
    """Turns reasoning on or off, by the template's own switch."""
    template_args: dict[str, bool | int | float | str] = Field(default_factory=dict)
    """More variables for the chat template."""


class LaunchSettings(Settings):
    """A server that the run starts and stops."""

    tp: int = Field(1, ge=1)
    """The tensor-parallel size. It takes that many GPUs, times any data-parallel or pipeline size in `args`."""
    args: tuple[str, ...] = ()
    """More flags for the server, as a list of words or as one line. Those that draftmill sets are refused.

    A value such as `${NAME}` is read from the environment at the launch. A secret one is shown in that form.
    """
    python: str = Field(default_factory=lambda: sys.executable, min_length=1)
    """The Python of the server's environment. By default it is draftmill's own."""
    startup_minutes: float = Field(45, gt=0)
    """How long the weights may take to load."""
    restarts: int = Field(10, ge=0)
    """How many crashes in a row the server is started again after. Two hours of running reset the count."""
    drafter: str = Field("none", min_length=1)
    """A drafter to generate with: `auto` for the store's best, an id in the store, a folder or a hub id.

    It is used only where it measures faster at the run's load, and it changes no fingerprint.
    """
    _secrets: dict[str, str] = PrivateAttr(default_factory=dict)

    def model_post_init(self, context: Any) -> None:
        """Takes the secrets out at once, so that no record, page or log can be given one."""
        self.__dict__["args"], self._secrets = hide_secrets(self.args)

    @property
    def secrets(self) -> dict[str, str]:
        """The value of each variable that stands in `args` for a secret that the recipe gave."""
        return self._secrets

    @property
    def gpus(self) -> int:
        return self.tp * tensor_parallel_groups(self.args)

    def with_flags(self, flags: Sequence[str]) -> Self:
        """Adds flags that draftmill has chosen."""
        return self.model_copy(update={"args": (*self.args, *flags)})

    @field_validator("args", mode="before")
    @classmethod
    def _words(cls, args: Any) -> Any:
        return shlex.split(args) if isinstance(args, str) else args

    @field_validator("args")
    @classmethod
    def _not_reserved(cls, args: tuple[str, ...]) -> tuple[str, ...]:
        if flag := reserved_flag(args):
            raise ValueError(f"leave out {flag}; draftmill sets it, or has no use for it")
        return args


class EngineSettings(Settings):
    """What runs the target."""

    kind: Literal["transformers", "sglang", "vllm"] = "transformers"
    """Runs the target in this process, or on SGLang or vLLM, which take either `urls` or `launch`."""
    batch_size: int = Field(64, ge=1)
    """The most samples in one batch of the transformers engine. By default they are 64 on a CPU, and 512 on a GPU."""
    batch_tokens: int = Field(32_768, ge=1)
    """The most tokens in one batch of the transformers engine, padding and new tokens included.

    By default they are 32,768, or on a GPU what takes a quarter of the free memory.
    """
    urls: tuple[str, ...] = ()
    """Servers that are already running."""
    launch: LaunchSettings | None = None
    spool: str | None = Field(None, min_length=1)
    """The folder where the servers write the states, as this machine sees it."""
    concurrency: int = Field(256, ge=1, le=MOST_CONCURRENCY)
    """Requests in flight on each server. By default they are 256, or fewer if a launched server's cache holds fewer."""
    timeout_minutes: float = Field(120, gt=0)
    """How long one answer may take, its wait in the server's queue included."""
    outage_minutes: float = Field(30, ge=0)
    """How long to wait when every server is down or busy."""
    api_key_variable: str | None = Field(None, pattern=r"^[A-Z_][A-Z0-9_]*$")
    """The environment variable that holds the API key of `urls`, by default `SGLANG_API_KEY` or `VLLM_API_KEY`.

    A launched server gets a new key.
    """
    served_model: str | None = None
    """The servers' path for the target, where that is not `target.model`."""
    allow_untested_version: bool = False
    """Allows capture from a version of the engine that it was not tested on."""

    @property
    def is_server(self) -> bool:
        return self.kind != "transformers"

    @property
    def gpus(self) -> int:
        """A server that is already running counts as one, since its size is not known."""
        return self.launch.gpus if self.launch else len(self.urls) or 1

    @property
    def key_variable(self) -> str:
        return self.api_key_variable or f"{self.kind.upper()}_API_KEY"

    def launching(self, kind: str, launch: LaunchSettings) -> Self:
        """Gives these settings for a server of that kind, which is launched whatever they name."""
        return self.model_copy(update={"kind": kind, "urls": (), "launch": launch})

    @field_validator("urls")
    @classmethod
    def _plain_urls(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        for url in urls:
            if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[\w./-]*)?", url):
                raise ValueError("each is like http://host:30000, with no password; the key comes from the environment")
        return tuple(dict.fromkeys(url.rstrip("/") for url in urls))

    @model_validator(mode="after")
    def _one_way_to_a_server(self) -> Self:
        ways = bool(self.urls) + (self.launch is not None)
        if self.is_server and ways != 1:
            raise ValueError(f"kind {self.kind} takes either `urls` or `launch`")
        if ways and not self.is_server:
            raise ValueError("`urls` and `launch` need `kind: sglang` or `kind: vllm`")
        return self


class GenerationSettings(Settings):
    """How the target answers the prompts."""

    max_new_tokens: int | None = Field(None, ge=2)
    """The longest answer. An answer also ends at the target's context length."""
    temperature: float = Field(0, ge=0)
    """0 is greedy. The model's own sampling defaults and penalties are never applied."""
    top_p: float = Field(1, gt=0, le=1)
    """Sampling keeps the likeliest tokens that add up to this probability."""
    seed: int = Field(0, ge=0, le=MAX_SEED)
    """Each sample's seed comes from this and its id."""
    keep_answers: bool = False
    """When the target gets new weights, keeps the stored answers, and only extracts again."""
    shard_rows: int = Field(128, ge=1)
    """Samples in a shard: the unit that is committed, and redone after a kill."""
    max_refused: float = Field(0.01, ge=0, lt=1)
    """A dataset fails if the engine can't take a larger share of its prompts."""


class ExtractionSettings(Settings):
    """Which hidden states are stored."""

    layers: Layers | None = None
    """The layers to store, in rising order, as transformers' `hidden_states` numbers them.

    Of N layers, EAGLE-3 reads `[2, N // 2, N - 3]` by default, or `[1, N // 2, N - 1]` if N is under 7. Block
    drafters read two more.
    """
    mode: Literal["stored", "one_pass", "online"] = "stored"
    """Extracts in a second pass, captures while generating, or stores nothing and extracts for each training step."""
    codec: Literal["bf16", "zstd", "int8", "int4"] | None = None
    """How states are stored. `zstd` loses nothing, `int8` takes half the space, and `int4` a third.

    By default it is `int8` from a hidden size of 2,048, unless the store has `bf16` states or the mode is `online`.
    Otherwise it is `bf16`.
    """
    budget_gb: float | None = Field(None, gt=0)
    """The most that the states of all datasets may take. A run that would pass it stops before extraction."""
    buffer: str | None = Field(None, min_length=1)
    """In the online mode, the folder or s3:// prefix through which states reach the trainer.

    By default it is a temporary folder.
    """
    buffer_gb: float = Field(16, gt=0)
    """The most that the buffer holds."""
    shard_mb: float | None = Field(None, gt=0)
    """The largest shard, before `zstd`. A sample that is larger gets a shard of its own."""
    max_refused: float = Field(0.01, ge=0, lt=1)
    """A dataset fails if the engine can't take a larger share of its samples."""

    @property
    def is_online(self) -> bool:
        return self.mode == "online"

    @field_validator("buffer")
    @classmethod
    def _known_place(cls, buffer: str | None) -> str | None:
        return buffer and _folder_or_s3(buffer)


class ValidationSettings(Settings):
    """How closely samples are checked, and how many may fail."""

    max_quarantined: float | None = Field(None, ge=0, le=1)
    """A dataset fails if a larger share of its samples fails a check. By default the limit depends on the cause."""
    positions: int = Field(16, ge=2, le=1024)
    """Tokens of each sample that its final state must explain."""
    second_pass: int = Field(4, ge=0)
    """Samples of each dataset that are extracted again, and compared."""
    max_state_error: float = Field(0.1, gt=0)
    """By what share of its length a row may differ between the two extractions.

    An engine that varies by itself is allowed more.
    """


_OneOrMore = BeforeValidator(as_list)


class NgramSettings(Settings):
    """What is tried for the n-gram drafter."""

    depths: Annotated[tuple[Annotated[int, Field(ge=2, le=256)], ...], _OneOrMore] = Field(
        (8, 18, 32), min_length=1, max_length=16
    )
    """The longest n-gram in the trie."""
    breadths: Annotated[tuple[Annotated[int, Field(ge=1, le=64)], ...], _OneOrMore] = Field(
        (1, 4, 10), min_length=1, max_length=16
    )
    """The most children of a node in a draft."""
    match_types: Annotated[tuple[Literal["BFS", "PROB"], ...], _OneOrMore] = Field(
        ("BFS", "PROB"), min_length=1, max_length=2
    )
    """Ranks continuations by recency, or by frequency."""
    draft_tokens: Annotated[tuple[Annotated[int, Field(ge=2, le=128)], ...], _OneOrMore] = Field((8, 16), max_length=16)
    """Draft sizes to report besides `evaluation.draft_length`, as SGLang counts them."""
    corpus_tokens: int = Field(10_000_000, ge=100, le=100_000_000)
    """The limit of the external corpus. At the default size, building it takes about 2 GB."""
    concurrency: int = Field(8, ge=1, le=4096)
    """Requests in flight in the replay."""


class ExportSettings(Settings):
    """How trained drafters are saved."""

    engine: Literal["sglang", "vllm"] | None = None
    """What will serve the drafter. By default it is vLLM if that is `engine.kind`, and otherwise SGLang."""
    launch: LaunchSettings | None = None
    """Launches that engine for the serving gate and the timing, if `engine.launch` does not. It has the same keys."""

    @model_validator(mode="after")
    def _names_what_it_launches(self) -> Self:
        if self.launch and not self.engine:
            raise ValueError("`launch` needs `engine: sglang` or `engine: vllm`")
        if self.launch and self.launch.drafter != "none":
            raise ValueError("`launch` generates no answers; `drafter` belongs in engine.launch")
        return self

    def launched_as(self, engine: EngineSettings) -> EngineSettings | None:
        """Gives the settings that launch the server of the drafters, if the recipe has any."""
        kind = self.engine or "sglang"
        if self.launch:
            return engine.launching(kind, self.launch)
        return engine if engine.kind == kind and engine.launch else None


class EvaluationSettings(Settings):
    """How acceptance is measured."""

    draft_length: int = Field(3, ge=1, le=16)
    """Tokens drafted for each verification step. By default they are 3, or a block drafter's whole block."""
    live_samples: int = Field(8, ge=0)
    """Held-out prompts that also go through a real draft-and-verify loop, on the transformers engine."""
    served_samples: int = Field(32, ge=0)
    """Held-out prompts on which a launched server's outputs are checked, and the fewest that it is timed on.

    0 turns the serving gate off, and a run's measurement of speed.
    """
    served_concurrency: int = Field(8, ge=1, le=MOST_CONCURRENCY)
    """The requests in flight that you will serve. The recommendation is for this load."""
    served_shapes: int = Field(2, ge=0, le=16)
    """How many more shapes of each trained drafter's draft are served and timed. Each starts the server again."""
    max_served_gap: float = Field(0.05, gt=0)
    """The run fails if served and offline acceptance differ by a larger share."""
    draft_cost: float | None = Field(None, ge=0, le=1)
    """The time of a drafter's forward pass, as a share of a step of the target.

    With this or `verify_cost`, a run that has no measurement estimates speed-ups. The other then counts as 0.
    """
    verify_cost: float | None = Field(None, ge=0, le=1)
    """What each drafted token adds to a step of the target, as a share of that step."""
    sweep_samples: int = Field(32, ge=0)
    """Held-out prompts on which chains and trees of many shapes are measured. 0 turns that off."""
    temperature: float | None = Field(None, ge=0)
    """The temperature that you will serve at, for the sweep and for benchmarks. By default it is the answers'."""

    @property
    def has_costs(self) -> bool:
        return self.draft_cost is not None or self.verify_cost is not None

    def for_drafter(self, own_length: int) -> Self:
        """Takes the drafter's own draft length, unless the recipe gives one."""
        return self if "draft_length" in self.model_fields_set else self.model_copy(update={"draft_length": own_length})


class BudgetSettings(Settings):
    """What a run may cost."""

    gpu_hours: float | None = Field(None, gt=0)
    """To end within this, the run chooses how many prompts to read, how many to answer and how long to train."""


@dataclass(frozen=True)
class Origin:
    """Where a recipe came from, by which a store tells it from others. It changes no result."""

    file: str | None = field(compare=False)
    digest: str = field(compare=False)
    """Of its keys, without any overrides."""
    is_named: bool = field(compare=False)


class Recipe(Settings):
    """All that a run needs to know."""

    target: TargetSettings
    datasets: tuple[DatasetSettings, ...]
    name: str = Field("recipe", pattern=r"^\w[\w.-]{0,63}$")
    """Names the store's pointer to this recipe's latest results. By default it comes from the file's name."""
    store: str = Field("./store", min_length=1)
    """A folder, or s3://bucket/prefix.

    `DRAFTMILL_STORE` replaces the default. S3 takes the standard AWS settings from the environment.
    """
    engine: EngineSettings = EngineSettings()
    generation: GenerationSettings = GenerationSettings()
    extraction: ExtractionSettings = ExtractionSettings()
    validation: ValidationSettings = ValidationSettings()
    training: TrainingSettings = TrainingSettings()
    drafters: Annotated[tuple[str | DrafterSettings, ...], BeforeValidator(parse_entries)] = (DEFAULT_FAMILY, NGRAM)
    """Which to build, of `eagle3`, `dspark`, `dflash`, `dflash2` and `ngram`.

    With `ngram` alone, nothing is extracted or trained.
    """
    ngram: NgramSettings = NgramSettings()
    export: ExportSettings = ExportSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    require: RequirementSettings = RequirementSettings()
    budget: BudgetSettings = BudgetSettings()
    _origin: Origin = PrivateAttr(Origin(None, "", False))

    def model_post_init(self, context: Any) -> None:
        keys = self.model_dump(mode="json", exclude_unset=True, exclude={"store"})
        self._origin = (context or {}).get("origin") or Origin(None, digest(keys), "name" in self.model_fields_set)
        if self.engine.kind == "vllm" and self.export.engine is None:
            self.__dict__["export"] = self.export.revised(engine="vllm")

    @property
    def origin(self) -> Origin:
        return self._origin

    @property
    def served_on(self) -> str:
        """Names the engine that is to serve the drafters."""
        return self.export.engine or "sglang"

    @property
    def serving(self) -> EngineSettings | None:
        """Gives the settings that launch that engine, if the recipe has any."""
        return self.export.launched_as(self.engine)

    @property
    def launch_to_serve(self) -> LaunchSettings:
        """Gives the launch of that engine. Of another engine's launch, only the number of GPUs carries over."""
        if self.serving and self.serving.launch:
            return self.serving.launch
        return LaunchSettings(tp=self.engine.launch.tp) if self.engine.launch else LaunchSettings()

    @property
    def weights(self) -> dict[str, float]:
        return {dataset.name: dataset.weight for dataset in self.datasets}

    @property
    def trained_drafters(self) -> list[TrainedDrafter]:
        return fill_in(self.drafters, self.training)

    def with_training(self, keys: Mapping[str, Mapping[str, Any]]) -> Self:
        """Gives the recipe in which each named drafter has those keys of `training` too."""
        entries: list[str | DrafterSettings] = []
        for entry in self.drafters:
            own = DrafterSettings(name=entry) if isinstance(entry, str) else entry
            entries.append(own.revised(training={**own.training, **keys[own.name]}) if keys.get(own.name) else entry)
        return self.revised(drafters=tuple(entries))

    def check_store_is_named(self) -> None:
        if "YOUR_BUCKET" in self.store:
            raise RecipeError("store: name a bucket of your own, as in --set store=s3://BUCKET/PREFIX")

    def answer_temperature(self, dataset: str) -> float:
        """Gives the temperature that is assumed for a dataset's imported answers whose rows state none."""
        stated = next(each.answer_temperature for each in self.datasets if each.name == dataset)
        return self.generation.temperature if stated is None else stated

    def last_stage(self, until: StageName) -> StageName:
        return "ngram" if not self.trained_drafters and reaches(until, "ngram") else until

    @field_validator("drafters")
    @classmethod
    def _valid_overrides(cls, drafters: tuple[str | DrafterSettings, ...], info: ValidationInfo) -> Any:
        # Without `training`, that section has a mistake of its own.
        entries = fill_in(drafters, info.data["training"]) if "training" in info.data else []
        if any(entry.name == MTP for entry in entries):
            raise ValueError(f"{MTP} is the name of the target's own head; give the drafter another")
        return drafters

    @field_validator("datasets")
    @classmethod
    def _distinct_names(cls, datasets: tuple[DatasetSettings, ...]) -> tuple[DatasetSettings, ...]:
        names = [dataset.name for dataset in datasets]
        if not names:
            raise ValueError("list at least one dataset")
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two datasets are named {repeated}")
        if not any(dataset.weight for dataset in datasets):
            raise ValueError("every weight is 0, so there is nothing to train on")
        if max(dataset.weight for dataset in datasets) < MIN_WEIGHT:
            raise ValueError(f"every weight is below {MIN_WEIGHT:g}, so an epoch would have no sample; raise one")
        return datasets

    @field_validator("store")
    @classmethod
    def _known_place(cls, store: str) -> str:
        return _folder_or_s3(store)
