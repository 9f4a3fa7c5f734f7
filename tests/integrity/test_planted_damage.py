"""Damage that an engine or a template could do, and so under valid checksums. Each kind has its own code."""

from dataclasses import replace

import pytest
import torch

from draftmill.engines.embedded import TransformersEngine
from draftmill.errors import IntegrityError
from draftmill.samples.tables import VERDICTS
from draftmill.store.tables import read_rows
from tests.support.kimi import CALL, IDS
from tests.support.project import with_fault

pytestmark = pytest.mark.slow

LENIENT = "validation.max_quarantined=1"


def errors(stages):
    """The codes of each quarantined sample."""
    rows = read_rows(stages.validate(), prefix=VERDICTS)
    return {
        r["sample_id"]: {f["code"] for f in r["findings"] if f["severity"] == "error"} for r in rows if r["quarantined"]
    }


def victims(project):
    """A sample that declares a tool, and one that doesn't. The second pass draws the first."""
    rows = sorted(read_rows(project.stages().tokenize()), key=lambda row: (row["tools"] == "[]", row["sample_id"]))
    return rows[0]["sample_id"], rows[-1]["sample_id"]


def changing(sample_id, change):
    return lambda results: (change(result) if result.sample_id == sample_id else result for result in results)


def test_sound_samples_have_no_findings(kimi):
    verdicts = kimi.stages().validate()
    assert (verdicts.manifest.rows, verdicts.manifest.stats["second_pass"]) == (12, 4)
    assert {(len(row["findings"]), row["explained"]) for row in read_rows(verdicts, prefix=VERDICTS)} == {(0, 1)}


def with_layer(aux, index, change):
    layers = list(aux.chunk(3, -1))
    layers[index] = change(layers)
    return torch.cat(layers, -1)


STATES = {
    "NaN": (lambda s: replace(s, aux=s.aux.index_fill(0, torch.tensor(3), torch.nan)), "not_finite"),
    "infinity": (lambda s: replace(s, final=s.final / 0), "not_finite"),
    "a row short": (lambda s: replace(s, aux=s.aux[1:]), "wrong_shape"),
    "other tokens": (lambda s: replace(s, token_ids=s.token_ids.roll(1)), "token_mismatch"),
    "another prompt length": (lambda s: replace(s, prompt_length=s.prompt_length - 1), "token_mismatch"),
    "a row of zeros": (lambda s: replace(s, aux=s.aux.index_fill(0, torch.tensor(5), 0)), "dead_rows"),
    "one layer twice": (lambda s: replace(s, aux=with_layer(s.aux, 2, lambda layers: layers[1])), "repeated_layer"),
    "a scaled layer": (lambda s: replace(s, aux=with_layer(s.aux, 0, lambda layers: layers[0] * 30)), "scale_outlier"),
    "rows a token late": (lambda s: replace(s, aux=s.aux.roll(1, 0), final=s.final.roll(1, 0)), "rows_shifted"),
    "rows a token early": (lambda s: replace(s, aux=s.aux.roll(-1, 0), final=s.final.roll(-1, 0)), "rows_shifted"),
}


@pytest.mark.parametrize("kind", STATES)
def test_damaged_states(generated_kimi, kind):
    kimi, (damage, code) = generated_kimi, STATES[kind]
    victim, _ = victims(kimi)
    with pytest.raises(IntegrityError, match=rf"1 of 12 samples failed validation \(1 {code}\)"):
        with_fault(kimi.stages(), "extract", changing(victim, damage)).validate()

    lenient = kimi.stages(LENIENT)
    assert errors(lenient) == {victim: {code}}
    assert victim not in {sample.sample_id for side in lenient.sample_set().split(0.2) for sample in side}


def test_int4_hides_none_of_that_damage_and_its_own_error_is_no_finding(generated_kimi):
    stages = generated_kimi.stages(LENIENT, "extraction.codec=int4", "validation.second_pass=12")
    planted = dict(zip(sorted(row["sample_id"] for row in read_rows(stages.generate())), STATES.values(), strict=False))
    with_fault(stages, "extract", lambda results: (planted.get(s.sample_id, [replace])[0](s) for s in results))
    assert errors(stages) == {victim: {code} for victim, (_, code) in planted.items()}


def fitted(tensor, rows):
    return tensor.repeat(rows // len(tensor) + 1, 1)[:rows]


def swapped(first, second, fields):
    def swap(results):
        by_id = {result.sample_id: result for result in results}
        for ours, theirs in ((first, second), (second, first)):
            if ours in by_id:
                yield replace(by_id[ours], **{f: fitted(sound[theirs][f], len(sound[ours][f])) for f in fields})
        yield from (result for result in by_id.values() if result.sample_id not in (first, second))

    sound = {}
    return swap, sound


@pytest.mark.parametrize(("fields", "code"), [(("aux", "final"), "unexplained_tokens"), (("aux",), "foreign_states")])
def test_two_samples_states_swapped(kimi, fields, code):
    first, second = victims(kimi)
    swap, sound = swapped(first, second, fields)
    clean = kimi.stages(f"store={kimi.folder / 'clean'}")
    with_fault(
        clean, "extract", lambda results: (sound.setdefault(s.sample_id, vars(s)) and s for s in results)
    ).extract()

    with_fault(kimi.stages(), "extract", swap).extract()
    assert errors(kimi.stages(LENIENT, "validation.second_pass=12")) == {first: {code}, second: {code}}


def test_a_final_state_from_before_the_norm(kimi):
    stages = kimi.stages(LENIENT)
    stages.generate()
    stages.engine._model.model.language_model.norm = torch.nn.Identity()
    stages.extract()
    assert [codes - {"scale_outlier"} for codes in errors(kimi.stages(LENIENT)).values()] == [{"final_not_normed"}] * 12


@pytest.mark.parametrize("codec", ["bf16", "int4"])
def test_wrong_layers_fail_the_dataset_though_only_a_few_samples_show_it(generated_kimi, monkeypatch, codec):
    kimi, real = generated_kimi, TransformersEngine.extract
    with monkeypatch.context() as patch:
        patch.setattr(TransformersEngine, "extract", lambda engine, groups, layers: real(engine, groups, [1, 3, 4]))
        kimi.stages(key := f"extraction.codec={codec}").extract()
    with pytest.raises(IntegrityError, match=r"\(4 wrong_layers\)\. 4 of the 4 that were extracted again"):
        kimi.stages(key, "validation.max_quarantined=0.5").validate()


ANSWERS = {
    "Hm, fine.<|im_end|>": "think_not_closed",
    "Hm.</think>Yes.</think>No.<|im_end|>": "think_repeated",
    "Hm.</think> <|im_end|>": "no_response",
    "<|im_end|>": "empty_output",
    "Hm. " + "Go on. " * 12: "loop",
    "Hm.</think>Yes.<|im_end|>More.<|im_end|>": "stop_mismatch",
    f"Hm.</think>{CALL.replace('<|tool_call_end|>', '')}<|im_end|>": "unbalanced_tool_call",
    f"Hm.</think>{CALL.replace('}', '')}<|im_end|>": "bad_tool_arguments",
    f"Hm.</think>{CALL.replace('weather', 'clock')}<|im_end|>": "undeclared_tool",
}


@pytest.mark.parametrize("answer", ANSWERS, ids=ANSWERS.values())
def test_a_malformed_answer(kimi, answer):
    victim, stages = victims(kimi)[0], kimi.stages(LENIENT)
    ids, reason = stages.template.encode(answer), "stop" if answer.endswith("<|im_end|>") else "length"
    with_fault(
        stages, "generate", changing(victim, lambda c: replace(c, output_ids=ids, finish_reason=reason, logprobs=[]))
    )
    # The model would not have said it, which is a finding too.
    assert {key: codes - {"unexplained_tokens"} for key, codes in errors(stages).items()} == {victim: {ANSWERS[answer]}}


def test_a_stop_token_given_to_a_cut_off_answer(kimi):
    def ended(completion):
        return replace(completion, output_ids=[*completion.output_ids[:-1], IDS["<|im_end|>"]])

    victim, _ = victims(kimi)
    stages = with_fault(kimi.stages(LENIENT, "generation.max_new_tokens=20"), "generate", changing(victim, ended))
    assert errors(stages) == {victim: {"stop_mismatch"}}


PROMPTS = {
    "doubled_bos": lambda text: f"[BOS][BOS]{text}",
    "missing_system": lambda text: text.replace("<|im_system|>system<|im_middle|>Be brief<|im_end|>", ""),
    "missing_user": lambda text: text.replace("me about", ""),
    "missing_tools": lambda text: text.replace("weather", "wether"),
    "wrong_prompt_ending": lambda text: text.removesuffix("<think>"),
}


@pytest.mark.parametrize("code", PROMPTS)
def test_a_prompt_that_lost_or_gained_something(kimi, code):
    rows = [{"system": "Be brief", "prompt": f"Tell me about {n}", "tools": [{"name": "weather"}]} for n in range(2)]
    (kimi.folder / "sums.jsonl").write_text("\n".join(str(row).replace("'", '"') for row in rows))
    stages = kimi.stages(LENIENT, "generation.max_new_tokens=4")
    encode = stages.template.encode
    stages.template.encode = lambda text: encode(PROMPTS[code](text) if "about 0" in text else text)
    ((_, codes),) = errors(stages).items()
    assert codes - {"think_not_opened"} == {code}


@pytest.mark.parametrize(("logprobs", "code"), [(True, "logprob_mismatch"), (False, "unexplained_tokens")])
def test_under_sampling_sound_states_pass_and_others_do_not(project, logprobs, code):
    stages = project.stages(LENIENT, "generation.temperature=0.5", "generation.max_new_tokens=24")
    if not logprobs:
        with_fault(stages, "generate", lambda results: (replace(result, logprobs=[]) for result in results))
    victim = max(read_rows(stages.generate()), key=lambda row: len(row["output_ids"]))["sample_id"]
    with_fault(stages, "extract", changing(victim, lambda s: replace(s, final=-s.final)))
    assert {key: codes for key, codes in errors(stages).items() if codes != {"empty_output"}} == {victim: {code}}


def test_a_cut_off_answer_is_counted_and_kept_unless_the_recipe_says_otherwise(kimi):
    short = "generation.max_new_tokens=30"
    stats = kimi.stages(short).validate().manifest.stats
    assert (stats["warnings"], stats["quarantined"]) == ({"cut_off": 6}, 0)
    assert kimi.stages(short).sample_set().left_out["sums"] == {}
    assert kimi.stages(short, "training.keep_cut_off=false").sample_set().left_out["sums"] == {"cut_off": 6}
