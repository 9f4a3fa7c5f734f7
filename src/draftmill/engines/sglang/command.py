"""SGLang's command line: its layer numbers, the drafts that each attention back end can verify, and the flags.

A back end that drops a tree's mask lets a drafted token see its siblings. The output then changes, with no error.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from draftmill.engines.serving import BLOCK_ALGORITHMS, CORPUS_FILE, MTP_ALGORITHM, DraftShape, Program, Speculation
from draftmill.errors import RecipeError
from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.recipe.flags import as_shell_command, value_of
from draftmill.target import Target
from draftmill.target.families import FAMILIES, UNKNOWN, Family, Numbering
from draftmill.target.profiles import KIMI

PROGRAM = Program("sglang", "SGLang", tested_versions=("1.0.1",), context_flag="--context-length")

_FLAGS = ("--attention-backend", "--prefill-attention-backend", "--decode-attention-backend")
_ALWAYS_MASKED = {"triton", "intel_amx", "torch_native"}
_ALWAYS_MASKED_WITHOUT_MLA = {"flashinfer", "aiter"}
"""FlashInfer's back end for MLA drops the mask."""
_MASKED_ABOVE_TOP_1 = {"fa3"}
"""It verifies causally at a top-k or a breadth of 1, although an n-gram draft of breadth 1 can be a tree."""
_SPARSE_CLASSES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")
"""Their own back end takes no tree, and any other would attend to other tokens than the model does."""

_DEEPSEEK_CLASSES = [name for each in FAMILIES if each.numbering.get("EAGLE3") == "deepseek" for name in each.classes]

SAMPLING_FLAG = "--speculative-use-rejection-sampling"
_INTERVAL_FLAG = "--prefill-decode-interval"
_KIMI_PARSERS = ("--reasoning-parser", "--tool-call-parser")
"""Other families' parsers differ between releases of one profile, and a wrong one can empty every answer."""
_USUAL_CONCURRENCY = str(EngineSettings().concurrency)


def verifies_trees(target: Target) -> bool:
    return target.architecture not in _SPARSE_CLASSES


def made_safe(target: Target, speculation: Speculation, args: Sequence[str]) -> tuple[Speculation, list[str]]:
    """Changes the back end, or an n-gram drafter's breadth, so that the server gives the target's own output."""
    if not speculation.is_tree:
        return speculation, list(args)
    always = _ALWAYS_MASKED | (set() if target.shape.mla else _ALWAYS_MASKED_WITHOUT_MLA)
    general, *by_phase = (value_of(args, flag) for flag in _FLAGS)
    chosen = {each or general for each in by_phase}
    # For a tree, SGLang's own choice is sound on every GPU, except under MLA.
    if chosen <= always | _MASKED_ABOVE_TOP_1 | (set() if target.shape.mla else {None}):
        words = list(args)
    else:
        words = [*_without_back_ends(args), _FLAGS[0], "triton"]
        chosen = {"triton"}
    if speculation.ngram and speculation.ngram["max_breadth"] == 1 and not chosen <= always:
        speculation = replace(speculation, ngram={**speculation.ngram, "max_breadth": 2})
    return speculation, words


def _without_back_ends(args: Sequence[str]) -> list[str]:
    pairs = zip(["", *args], args, strict=False)
    return [word for before, word in pairs if before not in _FLAGS and word.partition("=")[0] not in _FLAGS]


def sglang_layer_ids(architecture: str, layers: Sequence[int], algorithm: str, family: Family) -> list[int]:
    """`family` is the target's own, which may hold a numbering that the recipe states."""
    numbering = _numbering(architecture, algorithm, family)
    lowest = {"outputs": 1, "inputs": 0, "deepseek": 2}[numbering]
    if layers[0] < lowest:
        raise RecipeError(f"extraction.layers: SGLang serves {architecture} from layer {lowest} up, not {layers[0]}")
    return [layer - (numbering == "outputs") for layer in layers]


def layers_of_sglang_ids(architecture: str, ids: Sequence[int], algorithm: str, family: Family) -> list[int]:
    numbering = _numbering(architecture, algorithm, family)
    are_outputs = numbering == "outputs" or (numbering == "deepseek" and ids[0] == 1)
    return [each + are_outputs for each in ids]


def capture_ids(target: Target, layers: Sequence[int]) -> list[int]:
    """States are captured through the EAGLE-3 hook, whichever drafter will read them."""
    return sglang_layer_ids(target.architecture, layers, "EAGLE3", target.family)


def _numbering(architecture: str, algorithm: str, family: Family) -> Numbering:
    if numbering := family.numbering.get(algorithm):
        return numbering
    if family is UNKNOWN:
        raise RecipeError(
            f"target.model: SGLang's layer numbers are not known for {architecture}. Set target.layer_numbering to "
            "outputs if its id i is the output of layer i, as for most classes, or to inputs"
        )
    raise RecipeError(
        f"target.model: SGLang has no {algorithm} hook for {architecture}. Use engine.kind: vllm, or transformers "
        "with export.engine: vllm, or set target.layer_numbering if your release of SGLang has one"
    )


def speculative_flags(target: Target, speculation: Speculation) -> list[str]:
    if speculation.ngram:
        corpus = f"{speculation.path}/{CORPUS_FILE}"
        return ngram_flags(speculation.ngram, corpus, speculation.ngram["corpus_tokens"])
    if speculation.algorithm == MTP_ALGORITHM:  # For some classes, SGLang would read the head from the hub's main.
        revision = ("--speculative-draft-model-revision", target.hub_revision) if target.hub_revision else ()
        return ["--speculative-algorithm", MTP_ALGORITHM, *revision, *draft_flags(speculation)]
    # The drafter would inherit the target's back end, and on some GPUs an MLA target's takes nothing but MLA.
    needs_own_backend = target.architecture in _DEEPSEEK_CLASSES and not speculation.uses_mla
    needs_own_backend &= speculation.algorithm not in BLOCK_ALGORITHMS  # SGLang replaces such a back end for those.
    return [
        *("--speculative-algorithm", speculation.algorithm),
        *("--speculative-draft-model-path", speculation.path),
        *draft_flags(speculation),
        *(("--speculative-draft-attention-backend", "flashinfer") if needs_own_backend else ()),
    ]


def draft_flags(speculation: Speculation) -> list[str]:
    flags = _shape_flags(speculation.shape, speculation.algorithm, sampled=speculation.sampled)
    return [*flags, "--speculative-adaptive"] if speculation.adaptive else flags


def _shape_flags(shape: DraftShape, algorithm: str, *, sampled: bool) -> list[str]:
    """SGLang's draft tokens count the one that the target has just produced. DSpark and DFlash2 sample unasked."""
    if algorithm == "DSPARK":  # It refuses a number of draft tokens that is not its block's, but takes another block.
        return ["--speculative-dspark-block-size", str(shape.steps)]
    if algorithm == "DFLASH":
        return ["--speculative-num-draft-tokens", str(shape.draft_tokens)]
    return [
        *("--speculative-num-steps", str(shape.steps)),
        *("--speculative-eagle-topk", str(shape.topk)),
        *("--speculative-num-draft-tokens", str(shape.draft_tokens)),
        *([SAMPLING_FLAG] if sampled else []),
    ]


def ngram_flags(settings: Mapping[str, Any], corpus_path: str, corpus_tokens: int) -> list[str]:
    """`settings` are the fields of an `NgramConfig`."""
    values = {
        "max-trie-depth": settings["max_depth"],
        "max-bfs-breadth": settings["max_breadth"],
        "match-type": settings["match_type"],
    }
    if settings["external_budget"]:
        values["external-corpus-path"] = corpus_path
        values["external-corpus-max-tokens"] = corpus_tokens
        values["external-sam-budget"] = settings["external_budget"]
    flags = ["--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", str(settings["draft_tokens"])]
    return flags + [word for name, value in values.items() for word in (f"--speculative-ngram-{name}", str(value))]


def capture_flags(layer_ids: Sequence[int]) -> list[str]:
    """Gives the flags that capture states. No drafter runs: the algorithm only names the way of capturing."""
    return [
        "--enable-return-aux-hidden-states",
        *("--speculative-algorithm", "EAGLE3"),
        *("--return-aux-hidden-state-layer-ids", *map(str, layer_ids)),
    ]


def model_flags(target: Target) -> list[str]:
    flags = ["--model-path", target.model]
    if target.hub_revision:
        flags += ["--revision", target.hub_revision]
    return [*flags, "--trust-remote-code"] if target.trust_remote_code else flags


def launch_flags(launch: LaunchSettings) -> list[str]:
    return ["--tp-size", str(launch.tp), *launch.args]


def throughput_flags(args: Sequence[str]) -> list[str]:
    """Gathers prefills. Otherwise each new request interrupts the decoding, and a drafter shortens no prefill.

    With data-parallel attention, SGLang would also wait between the prefills of an extraction, where nothing decodes.
    """
    attention_copies = value_of(args, "--attn-dp-size", "--attention-data-parallel-size") or "1"
    if value_of(args, _INTERVAL_FLAG) or attention_copies != "1":
        return []
    return [_INTERVAL_FLAG, "4"]


def serving_flags(target: Target, speculation: Speculation | None, launch: LaunchSettings | None) -> list[str]:
    """Gives all flags but the model's and the address, both for a server that we launch and for the printed command."""
    args = launch_flags(launch) if launch else []
    drafting = []
    if speculation:
        speculation, args = made_safe(target, speculation, args)
        drafting = speculative_flags(target, speculation)
        if not value_of(args, "--max-running-requests"):  # With a drafter, SGLang's own is 48.
            args += ["--max-running-requests", _USUAL_CONCURRENCY]
    parsers = (flag for flag in _KIMI_PARSERS if target.profile.name == KIMI.name and not value_of(args, flag))
    return [*drafting, *(word for flag in parsers for word in (flag, "kimi_k2")), *args]


def launch_command(target: Target, speculation: Speculation | None, launch: LaunchSettings | None) -> str:
    words = ["python", "-m", "sglang.launch_server", *model_flags(target), *serving_flags(target, speculation, launch)]
    return as_shell_command(words, launch.args if launch else ())
