"""Checks on an engine that does not repeat itself, and verdicts on outputs that differ."""

from dataclasses import replace

import pytest
import torch

from draftmill.errors import IntegrityError, ServingGateError
from draftmill.evaluation.divergence import count_unexplained, describe_outputs, find_divergences
from draftmill.evaluation.serving_gate import enforce_gate, why_inconclusive
from draftmill.store.states import read_states
from draftmill.target.weights import read_head
from tests.support.project import with_fault


def noisy(project, share, *keys):
    def add_noise(results):
        for states in results:
            yield replace(states, aux=states.aux * (1 + share * torch.randn_like(states.aux)))

    torch.manual_seed(0)
    return with_fault(project.stages(*keys), "extract", add_noise)


@pytest.mark.parametrize("measured_first", [True, False])
def test_sound_states_pass_at_a_tolerance_from_the_engines_own_error(generated, measured_first):
    stages = noisy(generated, 0.1)
    if measured_first:
        assert 0.12 < stages.extract().manifest.stats["repeat_error"] < 0.18
    else:
        stages.extract_unchecked()
    stats = stages.validate().manifest.stats
    assert (stats["second_pass"], stats["second_pass_differs"]) == (4, 0)
    assert 0.24 < stats["second_pass_tolerance"] < 0.36


def test_an_engine_too_noisy_to_check_is_refused_before_extraction(generated):
    with pytest.raises(IntegrityError, match="--enable-deterministic-inference"):
        noisy(generated, 0.5).extract()
    assert list(generated.store.rglob("*.pt")) == []


def test_another_tolerance_reads_no_states_and_needs_no_engine(generated, monkeypatch):
    noisy(generated, 0.15).extract_unchecked()
    with pytest.raises(IntegrityError, match="wrong_layers"):
        generated.stages().validate()

    for name in ("checksum", "read_large", "read_range"):
        monkeypatch.setattr(f"draftmill.store.files.Files.{name}", lambda *_: pytest.fail("states were read"))
    monkeypatch.setattr("draftmill.engines.embedded.TransformersEngine._load", lambda _: pytest.fail("an engine ran"))
    stats = generated.stages("validation.max_state_error=0.3").validate().manifest.stats
    assert (stats["samples"], stats["second_pass"], stats["second_pass_differs"]) == (24, 4, 0)


def test_an_output_that_parts_at_a_near_tie_is_told_from_one_that_does_not(validated):
    stages = validated.stages()
    samples = [sample for shard in stages.extract().shards() for sample in read_states(stages.extract(), shard)[1]]
    head = read_head(stages.target)
    gaps = [-(sample.final.float() @ head.T).topk(2).values.diff()[:, 0] for sample in samples]
    sample, gap = min(zip(samples, gaps, strict=True), key=lambda pair: pair[1].min())
    output, at = sample.token_ids[sample.prompt_length :].tolist(), int(gap.argmin())
    ranked = [
        token for token in (head @ sample.final[at].float()).argsort(descending=True).tolist() if token != output[at]
    ]

    for token, unexplained, words in ((ranked[0], 0, "part at near ties"), (ranked[-1], 1, "no near tie")):
        found = find_divergences([sample], {sample.sample_id: [*output[:at], token, 5]}, stages.target)
        check = {"samples": 4, "identical_outputs": 3, "divergences": found}
        assert (found[0]["position"], count_unexplained(check), words in describe_outputs(check)) == (
            at,
            unexplained,
            True,
        )
    served = {"tau": 2, "offline_tau": 2, "samples": 4, "identical_outputs": 2, "divergences": found * 2}
    with pytest.raises(ServingGateError, match="changes the target's greedy output"):
        enforce_gate(served, 0.05, stages.extract())


@pytest.mark.parametrize(("tau", "shows_nothing"), [(1.0, True), (1.04, True), (1.2, False)])
def test_a_gate_that_a_broken_export_would_pass_says_so(tau, shows_nothing):
    assert ("shown nothing" in (why_inconclusive({"tau": tau, "offline_tau": tau}) or "")) == shows_nothing
