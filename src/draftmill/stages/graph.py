"""The one description of the DAG. `run`, `plan`, `validate`, `gc` and the report all read it.

A stage has one node for each dataset, for each trained drafter, or for the n-gram baseline. Each node is one artifact.
"""

from collections.abc import Sequence

from draftmill.recipe import Recipe
from draftmill.registry import NGRAM
from draftmill.stage_names import StageName, builds_ngram, reaches
from draftmill.stages import evaluate, export, extract, generate, ngram, tokenize, train, validate
from draftmill.stages.step import Node

_STAGES = (
    tokenize.STAGE,
    generate.STAGE,
    ngram.STAGE,
    extract.STAGE,
    validate.STAGE,
    train.STAGE,
    export.STAGE,
    evaluate.STAGE,
)
GRAPH = {stage.name: stage for stage in _STAGES}


def nodes_to_run(recipe: Recipe, until: StageName = "evaluate") -> list[Node]:
    """Lists the nodes of a run, each after its inputs."""
    until = recipe.last_stage(until)
    nodes = all_nodes(recipe, [drafter.name for drafter in recipe.trained_drafters])
    has_baseline = NGRAM in recipe.drafters and builds_ngram(until)
    return [node for node in nodes if (has_baseline if node.drafter == NGRAM else reaches(until, node.stage))]


def all_nodes(recipe: Recipe, drafters: Sequence[str]) -> list[Node]:
    """Lists each dataset's nodes, then the baseline's, and then those of each of the trained `drafters`."""
    return [
        *(Node(s.name, dataset=d.name) for d in recipe.datasets for s in _STAGES if s.per == "dataset"),
        *(Node(s.name, drafter=NGRAM) for s in _STAGES if s.per == "baseline"),
        *(Node(s.name, drafter=name) for name in drafters for s in _STAGES if s.per == "drafter"),
    ]


def inputs_of(recipe: Recipe, node: Node) -> list[Node]:
    """Lists all the nodes that must be finished before this one, the earliest first."""
    inputs: list[Node] = []
    stage = GRAPH[node.stage]
    while stage.after:
        stage = GRAPH[stage.after]
        if stage.per == "dataset":
            names = [node.dataset] if node.dataset else [dataset.name for dataset in recipe.datasets]
            inputs[:0] = (Node(stage.name, dataset=name) for name in names)
        else:
            inputs.insert(0, Node(stage.name, drafter=node.drafter))
    return inputs
