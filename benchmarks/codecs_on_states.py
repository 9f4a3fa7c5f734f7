"""Each codec's size and error on a run's real states. See docs/benchmarks.md."""

import argparse
from collections import Counter

import torch

from draftmill.integrity.tensors import row_errors
from draftmill.recipe import load_recipe
from draftmill.stages.lookup import Lookup
from draftmill.stages.workspace import open_workspace
from draftmill.store.states import StatesHeader, decode_states, encode_states, read_states
from draftmill.store.states.codecs import BYTES_PER_VALUE
from draftmill.target.weights import read_head


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", help="whose bf16 states are stored")
    recipe = load_recipe(parser.parse_args().recipe)
    lookup = Lookup(open_workspace(recipe))
    head, stored = read_head(lookup.workspace.target).float(), [lookup.dataset(d.name).states for d in recipe.datasets]
    for codec in BYTES_PER_VALUE:
        sums: Counter[str] = Counter()
        for states, shard in ((made, shard) for made in stored for shard in made.shards()):
            header, samples = read_states(states, shard)
            data = encode_states(StatesHeader(header.revision, header.layers, codec), samples)
            sums["bytes"] += len(data)
            for before, after in zip(samples, decode_states(data)[1], strict=True):
                errors = torch.cat(
                    [
                        row_errors(a, b)
                        for a, b in zip(
                            *(each.aux.chunk(len(header.layers), -1) for each in (after, before)), strict=True
                        )
                    ]
                )
                sums.update(tokens=len(before.token_ids), rows=len(errors), error=errors.sum().item())
                if codec == "int8":
                    same = (before.final.float() @ head.T).argmax(-1) == (after.final.float() @ head.T).argmax(-1)
                    sums.update(outputs=len(same), same=int(same.sum()))
        share = sums["bytes"] / (4 * 2 * head.shape[1] * sums["tokens"])
        print(f"{codec}: {sums['bytes'] / 1e6:.1f} MB, which is {share:.1%} of four bf16 states a token")
        print(f"  A row's error is {sums['error'] / sums['rows']:.2%} of its length")
        if sums["outputs"]:
            print(f"  The teacher chooses the same token in {sums['same'] / sums['outputs']:.1%} of the rows")


if __name__ == "__main__":
    main()
