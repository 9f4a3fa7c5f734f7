"""The τ of a perfect drafter, which drafts the target's own first choices, on sampled answers. See docs/benchmarks.md.

The target answers the standard run's held-out prompts. A draft is accepted where the target sampled that very token.
"""

import json
import tempfile
from itertools import takewhile
from pathlib import Path

from quality_store import build, parser_with_overrides
from regenerate import HELD_OUT_SHARE, HERE, STANDARD_ROWS, rows_of

from draftmill.drafters.acceptance import Acceptance, walk
from draftmill.planning.preflight import check_recipe
from draftmill.recipe import load_recipe
from draftmill.stages.step import Node
from draftmill.store.states import read_states
from draftmill.target.weights import read_head

DRAFT_LENGTHS = (3, 7)


def main() -> None:
    parser = parser_with_overrides(__doc__, HERE / "standard.yaml")
    parser.add_argument("--data", type=Path, default=HERE / "data/answered")
    options = parser.parse_args()
    rows = [row for file in sorted(options.data.glob("*.jsonl*")) for row in rows_of(file)[:STANDARD_ROWS]]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "held-out.jsonl")
        file.write_text("".join(json.dumps(row) + "\n" for key, row in rows if key < HELD_OUT_SHARE))
        datasets = [{"name": "held_out", "source": str(file), "answers": "generate"}]
        keys = [f"datasets={json.dumps(datasets)}", "generation.temperature=1", f"store={folder}/store"]
        workspace = check_recipe(load_recipe(options.recipe, [*keys, *options.overrides]))
        node = Node("extract", "held_out")
        states = build(workspace, node)[node]
        workspace.engine.release()
        samples = [sample for shard in states.shards() for sample in read_states(states, shard)[1]]

    head = read_head(workspace.target).float()
    totals = [Acceptance(length) for length in DRAFT_LENGTHS]
    for sample in samples:
        first_choices = (sample.final.float() @ head.T).argmax(-1)
        # An output's first token comes from the prefill, and is not drafted.
        hits = (first_choices == sample.token_ids[sample.prompt_length :])[1:].tolist()
        for total in totals:
            length = total.draft_length
            matched = [sum(takewhile(bool, hits[row : row + length])) for row in range(len(hits))]
            total.add(walk(matched, sample.prompt_length, length))
    for total in totals:
        print(f"With {total.draft_length} drafts, τ is {total.tau:.3f} on {total.samples} prompts")


if __name__ == "__main__":
    main()
