"""What each choice of the training recipe gives on the quality run. See docs/benchmarks.md.

The scores are on validation samples, so that choosing by them leaves the held-out prompts unseen.

Each recipe has three unroll steps. Over four epochs, the regularisers and the fit of `fc` together raise τ from 1.747
to 1.792.
"""

from quality_store import StoredRun, parser_with_overrides

SHORT_RUN = ["epochs=1", "unroll_steps=3", "validation=0.12"]
UNGUARDED = ["state_loss=0", "state_noise=0", "weight_decay=0", "train_head=true"]
RECIPES = {
    "plain": ["optimizer=adamw", "initialisation=random", "fc_norm=false", "norm_output=false"],
    "eagle-3.1": [*UNGUARDED, "optimizer=adamw", "initialisation=head"],
    "muon": [*UNGUARDED, "initialisation=head"],
    "lookup": [*UNGUARDED, "attention_width=1"],
    "wide": UNGUARDED,
    "default": [],
    "lk-hybrid": ["loss=lk_hybrid"],
    "lk-log": ["loss=lk_log"],
}


def main() -> None:
    parser = parser_with_overrides(__doc__)
    parser.add_argument("recipes", nargs="*", default=list(RECIPES), help=f"of: {', '.join(RECIPES)}")
    arguments = parser.parse_args()
    for name in arguments.recipes:
        keys = [f"training.{key}" for key in (*SHORT_RUN, *RECIPES[name])]
        validation = StoredRun([*keys, *arguments.overrides], arguments.recipe).train().manifest.stats["validation"]
        taus = ", ".join(f"{epoch['tau']:.3f}" for epoch in validation["by_epoch"])
        print(f"{name}: τ by epoch {taus}, on {validation['samples']} samples", flush=True)


if __name__ == "__main__":
    main()
