"""The end of a run: what was built, how good it is, how to serve it, and what to do next. The report has the rest."""

import textwrap
from collections.abc import Iterator

from draftmill.cli.text import COLUMNS, command_lines, print_table, printable
from draftmill.evaluation.benchmark_scores import describe_rows
from draftmill.evaluation.comparison import REPLAYS_SGLANG, describe_tau, title_of, trained_only
from draftmill.evaluation.divergence import describe_outputs
from draftmill.evaluation.results import BenchmarkScores, server_of
from draftmill.evaluation.serving_gate import why_inconclusive
from draftmill.flows.result import RunResult
from draftmill.registry import MTP, NGRAM

_LABEL_WIDTH = 9


def print_summary(result: RunResult) -> None:
    for benchmark in result.benchmarks:
        _print_benchmark(benchmark)
    print()
    _print_sentences("Built", [_what_was_built(result)])
    _print_sentences("Budget", [result.budget] if result.budget else [])
    if result.drafter is None:
        last = result.stages[-1].stage
        _print_lines("Stored", [printable(stage.uri) for stage in result.stages if stage.stage == last])
    _print_sentences("Quality", list(_quality(result)))
    _print_sentences("Checked", list(_checks(result)))
    _print_sentences("Advice", list(_advice(result)))
    if command := result.recommended_command:
        drafter = "the target's own MTP head" if result.recommended == MTP else result.recommended_folder
        _print_lines("Drafter", [printable(drafter or "none")])
        _print_lines("Serve", command_lines(command, COLUMNS - _LABEL_WIDTH))
    elif result.drafter:
        _print_lines("Drafter", [printable(result.drafter)])
    _print_sentences("Next", [result.next_step] if result.next_step else [])
    _print_lines("Report", [printable(result.report)] if result.report else [])


def _print_lines(label: str, lines: list[str]) -> None:
    for index, line in enumerate(lines):
        print(("" if index else f"{label}:").ljust(_LABEL_WIDTH) + line)


def _print_sentences(label: str, sentences: list[str]) -> None:
    texts = (printable(sentence.replace("τ", "tau")) for sentence in sentences)
    wrapper = textwrap.TextWrapper(COLUMNS - _LABEL_WIDTH, break_on_hyphens=False)
    _print_lines(label, [line for text in texts for line in wrapper.wrap(text)])


def _what_was_built(result: RunResult) -> str:
    of_datasets = [stage for stage in result.stages if stage.dataset]
    last = of_datasets[-1].stage
    count = sum(stage.rows for stage in of_datasets if stage.stage == last)
    samples = f"{count:,} {'prompts' if last == 'tokenize' else 'samples'}"
    names = [title_of(name) for name in result.drafters]
    if names:
        text = f"{' and '.join(names)} drafter{'s' * (len(names) > 1)}, from {samples}."
    else:
        text = f"{samples}, as far as {result.stages[-1].stage}."
    if all(stage.cached for stage in result.stages):
        return f"{text} The store had it all."
    answers = [stage for stage in of_datasets if stage.stage == "generate"]
    reused = sum(stage.reused for stage in answers)
    texts = sum(stage.source_texts for stage in answers)
    new = sum(stage.rows for stage in answers) - reused - texts
    others = "".join(
        f", {count:,} {what}" for count, what in ((reused, "reused"), (texts, "from the sources")) if count
    )
    return f"{text} Answers: {new:,} new{others}." if others else text


def _quality(result: RunResult) -> Iterator[str]:
    for name, results in result.evaluation.items():
        sentence = f"{title_of(name)}: tau {describe_tau(results)}, with {results['draft_length']} tokens drafted."
        initial = results.get("initial")
        if initial and initial["tau"]:
            sentence += f" It started from a drafter with tau {initial['tau']:.2f}."
        yield sentence
    if result.evaluation:
        samples = next(iter(result.evaluation.values()))["samples"]
        yield (
            f"tau is the tokens from each pass of the target, and 1 with no drafter. These are for {samples:,} "
            "held-out prompts, with 95% intervals."
        )
    if NGRAM in result.evaluation and result.served_on == "vllm":
        yield REPLAYS_SGLANG


def _checks(result: RunResult) -> Iterator[str]:
    """Gives each trained drafter's strongest check: the serving gate, or else the loop in this process."""
    trained = trained_only(result.evaluation)
    for name, results in trained.items():
        whose = f"{title_of(name)}: " if len(trained) > 1 else ""
        if served := results["served"]:
            yield (
                f"{whose}{server_of(served)} serves it at tau {served['tau']:.2f}, against {served['offline_tau']:.2f} "
                f"offline; {describe_outputs(served)}. {why_inconclusive(served) or ''}"
            )
        elif live := results["live"]:
            yield f"{whose}With the drafter, {describe_outputs(live)}. No server has served it in this run."


def _advice(result: RunResult) -> Iterator[str]:
    if result.short_advice:
        yield result.short_advice
    choice = result.recommendation
    if choice and choice.drafter and choice.basis == "unmeasured" and len(choice.commands) > 1:
        yield f"A higher tau need not be faster, so this command serves the first drafter, {title_of(choice.drafter)}."
    if result.recommended_folder and result.recommended_folder == result.drafters.get(NGRAM):
        yield "The n-gram drafter's folder has your model's answers in plain text."


def _print_benchmark(benchmark: BenchmarkScores) -> None:
    drafters = benchmark["drafters"]
    lines = [["Category", "Rows", *(f"{title_of(name)} tau" for name in drafters)]]
    for category in (*next(iter(drafters.values()))["by_category"], None):
        counts = [each if category is None else each["by_category"][category] for each in drafters.values()]
        taus = ("-" if each["tau"] is None else f"{each['tau']:.2f}" for each in counts)
        lines.append([printable(category or "(overall)"), str(counts[0]["samples"]), *taus])
    print(f"\n{printable(describe_rows(benchmark))}")
    print_table(lines)
