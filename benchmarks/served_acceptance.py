"""The quality run's drafter through the serving gate, on all its held-out prompts. See docs/benchmarks.md."""

from quality_store import open_run, parser_with_overrides

from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.stages.export import export
from draftmill.evaluation.held_out import draw_prompts
from draftmill.evaluation.serving_gate import measure_serving
from draftmill.stages.train import split_three_ways, train


def main() -> None:
    parser = parser_with_overrides(__doc__)
    parser.add_argument("python", help="of SGLang's environment")
    arguments = parser.parse_args()
    recipe, checked, corpus = open_run(arguments.overrides)
    store, target = checked.store, checked.target
    trained, (_, _, held_out) = (
        train(store, recipe.training, target, corpus),
        split_three_ways(recipe.training, target.shape, corpus),
    )
    prompts = draw_prompts(corpus, held_out, target, len(held_out))
    engine = EngineSettings(kind="sglang", launch=LaunchSettings(python=arguments.python))
    print(measure_serving(recipe.evaluation, engine, target, prompts, trained, export(store, target, trained)))


if __name__ == "__main__":
    main()
