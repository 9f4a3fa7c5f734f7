"""The quality run's drafter through the serving gate, on all its held-out prompts. See docs/benchmarks.md."""

from quality_store import StoredRun, parser_with_overrides

from draftmill.data.sources import StoredStates
from draftmill.evaluation.held_out import choose_prompts
from draftmill.evaluation.serving_gate import measure_serving
from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.stages.evaluate import settings_for
from draftmill.stages.export import export


def main() -> None:
    parser = parser_with_overrides(__doc__)
    parser.add_argument("python", help="of SGLang's environment")
    arguments = parser.parse_args()
    run = StoredRun(arguments.overrides, arguments.recipe)
    recipe, store, target, trained, (_, _, held_out) = run.recipe, run.store, run.target, run.train(), run.sides()
    prompts = choose_prompts(run.corpus, held_out, target, len(held_out), StoredStates())
    engine = EngineSettings(kind="sglang", launch=LaunchSettings(python=arguments.python))
    settings = settings_for(recipe.evaluation, trained)
    print(measure_serving(settings, engine, target, prompts, trained, export(store, target, trained)))


if __name__ == "__main__":
    main()
