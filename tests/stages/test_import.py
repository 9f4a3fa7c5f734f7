"""`answers: import`, from the source to a drafter."""

import json
from dataclasses import replace

import pytest
import torch
from transformers import LlamaConfig

from draftmill.errors import IntegrityError
from draftmill.planning.plan import make_plan
from draftmill.samples.tables import REJECTS
from draftmill.stages.graph import GRAPH, inputs_of, nodes_to_run
from draftmill.stages.lookup import Lookup
from draftmill.stages.step import Step
from draftmill.store.tables import read_rows
from tests.support.kimi import kimi_rows
from tests.support.models import TINY, save_tiny_model, tiny_tokenizer
from tests.support.project import Project, with_fault, write_jsonl
from tests.support.training import contents

pytestmark = pytest.mark.slow

ONLY_IMPORTED = "datasets=[{name: sums, source: answers.jsonl, answers: import}]"


def token_rows(generations, *columns):
    ids = ("prompt_ids", "output_ids")
    return [
        {key: row[key].tolist() for key in ids} | {key: row[key] for key in columns} for row in read_rows(generations)
    ]


def importing(project, rows, *keys):
    file = write_jsonl(project.folder / "answers.jsonl", rows)
    return project.stages(ONLY_IMPORTED.replace(file.name, str(file)), *keys)


def run(stages, until):
    """Through the graph, with an engine that fails if it is asked to generate before a measurement."""
    workspace, made = stages.workspace, {}
    for node in nodes_to_run(stages.recipe, until):
        with pytest.MonkeyPatch.context() as patch:
            if node.stage not in ("ngram", "evaluate"):
                patch.setattr(type(workspace.engine), "generate", None)
            made[node] = GRAPH[node.stage].build(
                Step(workspace, node, {n: made[n] for n in inputs_of(stages.recipe, node)})
            )
    return made[node]


@pytest.mark.skipif(torch.cuda.is_available(), reason="FlashAttention's backward pass is not repeatable to the bit")
def test_a_stores_generations_imported_elsewhere_train_to_the_same_weights(validated, tmp_path_factory, tiny_model):
    own, elsewhere = validated.stages(), Project(tmp_path_factory.mktemp("elsewhere"), tiny_model)
    # With the store's ids, and with nothing but the tokens.
    write_jsonl(elsewhere.folder / "sums.jsonl", token_rows(own.generate("sums"), "sample_id", "split_key"))
    write_jsonl(elsewhere.folder / "stories.jsonl", token_rows(own.generate("stories")))
    stages = elsewhere.stages("datasets.sums.answers=import", "datasets.stories.answers=import")
    evaluated = run(stages, "evaluate").manifest.stats["eagle3"]

    theirs, ours = contents(stages.train())["model"], contents(own.train())["model"]
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []
    assert evaluated["tau"] == own.evaluate()["tau"]
    assert {row["revision"] for row in read_rows(stages.generate())} == {"imported"}


def test_a_stores_generations_written_as_text_come_back_as_their_tokens(generated_kimi):
    own, logs = generated_kimi.stages(), []
    generations = list(read_rows(own.generate()))
    for asked, row in zip(kimi_rows(12), generations, strict=True):
        reasoning, _, rest = own.template.decode(row["output_ids"][:-1].tolist()).partition("</think>")
        arguments = rest.partition("<|tool_call_argument_begin|>")[2].partition("<|")[0]
        said = (
            {"tool_calls": [{"function": {"name": "weather", "arguments": arguments}}]}
            if arguments
            else {"content": rest}
        )
        choice = {"message": {"role": "assistant", "reasoning_content": reasoning, **said}, "finish_reason": "stop"}
        logs.append({"request": asked | {"system": "Be brief"}, "response": {"choices": [choice]}})

    stages = importing(generated_kimi, logs)
    assert run(stages, "validate").manifest.rows == 12
    columns = ("sample_id", "split_key", "finish_reason")
    assert token_rows(stages.generate(), *columns) == token_rows(own.generate(), *columns)


def test_token_rows_whose_prompt_declares_a_tool_pass_and_are_found_by_their_own_id(generated_kimi, command):
    rows = [row | {"sample_id": 1600 + n} for n, row in enumerate(token_rows(generated_kimi.stages().generate()))]
    stages = importing(generated_kimi, rows, "extraction.mode=one_pass")
    assert run(stages, "validate").manifest.stats["findings"] == {}
    assert token_rows(stages.generate()) == token_rows(generated_kimi.stages().generate())

    dataset = ONLY_IMPORTED.replace("answers.jsonl", str(generated_kimi.folder / "answers.jsonl"))
    code, output, errors = command("inspect", generated_kimi.recipe_file, "--set", dataset, "--sample", 1601, "--json")
    assert code == 0, errors
    (sample,) = json.loads(output)["samples"]
    assert sample["sample_id"] == list(read_rows(stages.generate()))[1]["sample_id"]
    assert [part["label"] for part in sample["output"]["parts"]] == ["thinking", "tool call", "stop"]


def test_bad_token_rows_are_set_aside_and_a_changed_answer_is_imported_again(project):
    outputs = [[7, 1], [8, 9], [320], [-100], [7] * 511, [7, 1, 1], [7, 1]]
    rows = [{"prompt_ids": [0, 5], "output_ids": output, "finish_reason": "stop"} for output in outputs]
    stages = importing(project, rows, "datasets.sums.max_rejected=1")
    planned = {stage.stage: stage for stage in make_plan(Lookup(stages.workspace)).stages}
    assert (planned["generate"].samples, planned["generate"].tokens, planned["generate"].hours) == (2, 4, 0)

    first = stages.generate()
    assert first.manifest.work.samples == 2
    assert [row["finish_reason"] for row in read_rows(first)] == ["stop", "length"]
    reasons = [
        "token 320 is outside",
        "token -100 is outside",
        "context is 512",
        "after a stop token",
        "same prompt and",
    ]
    rejects = read_rows(stages.tokenize(), prefix=REJECTS)
    assert all(words in reject["reason"] for words, reject in zip(reasons, rejects, strict=True))

    same = importing(
        project, rows, "datasets.sums.max_rejected=1", "generation.temperature=1", "datasets.sums.answer_temperature=1"
    )
    assert same.generate().cached
    assert next(read_rows(importing(project, [rows[0] | {"output_ids": [6, 1]}]).generate()))["output_ids"][0] == 6


@pytest.mark.parametrize("mode", ["stored", "online"])
def test_another_models_answers_draw_a_warning_and_are_kept(project, tmp_path, caplog, mode):
    other = project.stages(f"target.model={save_tiny_model(tmp_path / 'other', seed=1)}")
    stages = importing(project, token_rows(other.generate()), f"extraction.mode={mode}", "generation.temperature=1")
    assert run(stages, "validate").manifest.stats["damaged"] == 0
    assert "sums: another model seems to have written the imported answers" in caplog.text


def test_the_targets_sampled_answers_pass_and_their_temperature_settles_the_doubt(project, caplog):
    rows = token_rows(project.stages("generation.temperature=0.6").generate())
    assert run(importing(project, rows), "validate").manifest.stats["damaged"] == 0
    assert "If the target did sample them, at about 0.6," in caplog.text

    caplog.clear()
    assert run(importing(project, rows, "datasets.sums.answer_temperature=0.6"), "validate").cached
    run(importing(project, [row | {"temperature": 0.6} for row in rows]), "validate")
    assert "another model" not in caplog.text


def damaged(stages, damage):
    return with_fault(stages, "extract", lambda all_: (replace(s, final=damage(s.final)) for s in all_))


@pytest.mark.parametrize(
    ("damage", "code"), [(lambda f: f.roll(1, 0), "rows_shifted"), (lambda f: f / 3, "final_not_normed")]
)
def test_wrong_states_of_imported_answers_are_still_errors(generated, damage, code):
    with pytest.raises(IntegrityError, match=code):
        damaged(importing(generated, token_rows(generated.stages().generate())), damage).validate()


def test_a_shift_shows_in_sampled_answers_too_short_to_show_it_alone(project, tmp_path):
    # The usual tiny model's state hardly changes from one token to the next.
    model = save_tiny_model(tmp_path / "sharp", LlamaConfig(**TINY | {"initializer_range": 0.15}))
    keys = (f"target.model={model}", "generation={temperature: 2.5, max_new_tokens: 3}")
    stages = importing(project, token_rows(project.stages(*keys).generate()), *keys)
    with pytest.raises(IntegrityError, match=r"tokens next to their own .*rows_shifted.* To extract again"):
        damaged(stages, lambda final: final.roll(-1, 0)).validate()


def test_a_source_says_once_that_its_answers_are_ignored(project, caplog):
    write_jsonl(project.folder / "sums.jsonl", [{"prompt": f"Add {n}", "response": "Done"} for n in range(3)])
    for keys, times in (([], 1), ([], 0), (["datasets.sums.answers=generate", "datasets.sums.limit=2"], 0)):
        caplog.clear()
        stages = project.stages(*keys)
        stages.tokenize("sums"), stages.tokenize("stories")
        assert caplog.text.count("holds answers, which are ignored") == times
    assert project.stages("datasets.sums.answers=generate").tokenize().cached


def logged(answer, question="Is it dry?", **request):
    message = {"role": "assistant", "content": ""} | answer
    return {"request": {"messages": [{"role": "user", "content": question}], **request}, "response": message}


def decoded(stages):
    rows = read_rows(stages.generate())
    return [tuple(stages.template.decode(row[key].tolist()) for key in ("prompt_ids", "output_ids")) for row in rows]


def test_each_request_gets_the_template_with_its_own_switches(kimi):
    hostile = {"tokenize": True, "add_generation_prompt": False, "chat_template": "x", "unknown": 1}
    rows = [
        logged({"content": "Yes."}, chat_template_kwargs={"thinking": False}),
        logged({"content": "Yes.", "reasoning_content": "Look."}, "And now?", chat_template_kwargs=hostile),
    ]
    stages = importing(kimi, rows)
    (instant, instant_answer), (thinking, thinking_answer) = decoded(stages)
    assert (instant.endswith("<think></think>"), instant_answer) == (True, "Yes.<|im_end|>")
    assert (thinking.endswith("<think>"), thinking_answer) == (True, "Look.</think>Yes.<|im_end|>")
    assert [stages.workspace.checker.check_tokens(each).findings for each in stages.answered()[0].samples()] == [[], []]


def test_an_answer_ends_in_the_token_that_this_model_writes_there(tmp_path):
    template = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    model = save_tiny_model(tmp_path / "model", LlamaConfig(**TINY | {"vocab_size": TINY["vocab_size"] + 3}))
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_tokens(["<|assistant|>", "<|tool|>", "<|user|>"])
    tokenizer.save_pretrained(model)
    stops = tokenizer.convert_tokens_to_ids(["<|end|>", "<|tool|>", "<|user|>"])
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    matched = {"finish_reason": "stop", "stop_reason": stops[0]}
    rows = [
        logged({"content": "Yes."}),
        logged({"tool_calls": [{"name": "rain", "arguments": {}}]}),
        logged({"content": "No.", **matched}),
        logged({"content": "Maybe", "stop_reason": "model_context_window_exceeded"}),
    ]
    answers = [answer for _, answer in decoded(importing(Project(tmp_path, model), rows))]
    assert answers == ["Yes.<|user|>", '{"name": "rain", "arguments": {}}<|tool|>', "No.<|end|>", "Maybe"]


def test_a_responses_own_ids_are_kept_and_a_mask_may_cover_the_line_break_after_the_stop(project):
    line_break = project.stages().template.encode("\n")
    choice = {"message": {"role": "assistant", "content": "Yes."}, "token_ids": [40, 41, 2]}
    rows = [
        logged({}) | {"response": {"choices": [choice]}},
        {"input_ids": [0, 50, 42, 1, *line_break], "loss_mask": [0, 0, 1, 1, 1]},
    ]
    assert [row["output_ids"] for row in token_rows(importing(project, rows).generate())] == [[40, 41, 2], [42, 1]]
