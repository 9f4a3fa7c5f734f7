"""Finding a recipe's artifacts, whole or damaged, by walking the graph without building anything."""

import logging
from collections.abc import Mapping
from contextlib import suppress

from draftmill.errors import DamagedRecordError, DamagedShardError, DataError, RecipeError
from draftmill.samples.dataset import DatasetChain
from draftmill.stages.graph import GRAPH, all_nodes, inputs_of
from draftmill.stages.step import Node, Step, chain_of
from draftmill.stages.tokenize import latest_prompts_of, tokenize_spec
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact

logger = logging.getLogger(__name__)


class Lookup:
    """Looks each node up once. `known` are artifacts that the caller has already.

    With `only_reusable`, it finds only what a run would reuse. Otherwise it also finds what was made from an earlier
    version of a source, and what other weights have answered, since those are still worth a look.
    """

    def __init__(
        self,
        workspace: Workspace,
        *,
        only_reusable: bool = False,
        keep_answers: bool | None = None,
        known: Mapping[Node, Artifact | None] | None = None,
    ) -> None:
        self.workspace, self._only_reusable = workspace, only_reusable
        usual = not only_reusable or workspace.recipe.generation.keep_answers
        self._keep_answers = usual if keep_answers is None else keep_answers
        self._found = dict(known or {})
        self.visited = {artifact.path for artifact in self._found.values() if artifact}
        """The path of each artifact that was looked for, there or not."""
        self.damaged_manifests: list[str] = []
        """Those that were met on the way."""
        self.blocked: list[DamagedShardError] = []
        """The damaged shards without which a node's place can't be worked out."""
        self.missing: dict[Node, str | None] = {}
        """Each node that has all its inputs and no artifact, with its path. That is None if its source is gone."""

    def find(self, node: Node) -> Artifact | None:
        """Finds the node's artifact. It is there only if all of its inputs are."""
        if node not in self._found:
            inputs = inputs_of(self.workspace.recipe, node)
            found = {each: artifact for each in inputs if (artifact := self.find(each))}
            step = Step(self.workspace, node, found, keep_answers=self._keep_answers)
            self._found[node] = self._search(step) if len(found) == len(inputs) else None
        return self._found[node]

    def dataset(self, name: str) -> DatasetChain:
        nodes = (node for node in all_nodes(self.workspace.recipe, []) if node.dataset == name)
        return chain_of(name, {node: artifact for node in nodes if (artifact := self.find(node))})

    def everything(self) -> dict[Node, Artifact]:
        """Finds all that the recipe reaches. The baseline's artifact counts even if `drafters` leaves it out."""
        nodes = all_nodes(self.workspace.recipe, list(self.workspace.drafters))
        return {node: artifact for node in nodes if (artifact := self.find(node))}

    def _search(self, step: Step) -> Artifact | None:
        stage = GRAPH[step.node.stage]
        store = step.store
        try:
            spec = stage.spec(step)
        except DamagedShardError as error:
            self.blocked.append(error)
            return None
        except DataError as error:  # The source is gone, or can't be reached.
            logger.warning("%s: %s", step.node.dataset, error)
            artifact = path = None
        else:
            path = store.locate(spec)
            self.visited.update([path, *map(store.locate, stage.also_writes(step))])
            artifact = store.recorded(spec)
            if artifact is None and (damaged := store.damaged_manifest(spec)):
                self.damaged_manifests.append(damaged)
        if stage.after is None and not self._only_reusable:
            artifact = self._with_rotated_rows(step) or artifact or self._earlier_prompts(step)
        if artifact is None:
            self.missing[step.node] = path
        return artifact

    def _with_rotated_rows(self, step: Step) -> Artifact | None:
        """Finds the prompts of the last `follow`, if it kept rows that the source no longer has."""
        with suppress(DamagedRecordError, RecipeError):  # Whatever needs the pointer names its fault.
            latest = latest_prompts_of(step)
            if latest and "keeps" in latest.manifest.spec.settings:
                self.visited.add(latest.path)
                return latest
        return None

    def _earlier_prompts(self, step: Step) -> Artifact | None:
        """Finds the newest prompts that were read in the same way from an earlier version of the source."""
        dataset = step.dataset_settings
        wanted = tokenize_spec(dataset, None, step.target, self.workspace.template).settings
        found = step.store.of_dataset("tokenize", dataset.name)
        unlike = dict.fromkeys(("source", "reader", "splitting"))  # An earlier release may have read it.
        if newest := next((each for each in found if each.manifest.spec.settings | unlike == wanted | unlike), None):
            logger.warning("%s: this is what was read from its source on %s", dataset.name, newest.manifest.created)
            self.visited.add(newest.path)
        return newest
