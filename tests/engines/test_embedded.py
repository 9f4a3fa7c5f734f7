import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from draftmill.engines import ExtractionRequest, GenerationRequest, Sampling
from draftmill.engines.embedded import TransformersEngine
from draftmill.engines.sampling import choose_tokens
from draftmill.errors import EngineError
from draftmill.recipe import EngineSettings
from draftmill.target.weights import read_head
from tests.support.models import SMOLLM, target_of

pytestmark = pytest.mark.slow


def cpu_engine(model, **settings):
    return TransformersEngine(target_of(model), EngineSettings(**settings), torch.device("cpu"))


@pytest.mark.gpu
def test_on_a_gpu_the_states_are_the_cpus_and_explain_what_was_generated(tiny_model):
    target, requests, layers = target_of(tiny_model), random_requests(12), (2, 4, 5)
    on_gpu = TransformersEngine(target, EngineSettings(), torch.device("cuda"))
    answers = outputs(on_gpu, requests, Sampling())
    assert outputs(on_gpu, requests, Sampling(temperature=1.0)) != answers
    wanted = [
        ExtractionRequest(r.sample_id, np.concatenate([r.prompt_ids, answers[r.sample_id]]), len(r.prompt_ids))
        for r in requests
    ]
    ours, expected = ({s.sample_id: s for s in e.extract([wanted], layers)} for e in (on_gpu, cpu_engine(tiny_model)))
    agreed = []
    for name, states in ours.items():
        assert (states.aux.float() - expected[name].aux.float()).norm() < 0.03 * expected[name].aux.float().norm()
        agreed += ((states.final.float() @ read_head(target).T).argmax(-1) == torch.tensor(answers[name])).tolist()
    assert np.mean(agreed) > 0.9
    for completion in on_gpu.generate([requests], Sampling(), layers=layers):
        second_pass = expected[completion.sample_id]
        for name in ("aux", "final"):
            captured, extracted = getattr(completion.states, name).float(), getattr(second_pass, name)
            assert (captured - extracted).norm() < 0.03 * extracted.norm()


def random_requests(count):
    rng = np.random.default_rng(0)
    return [GenerationRequest(str(i), rng.integers(3, 300, rng.integers(1, 30)), 8 + i, i) for i in range(count)]


def outputs(engine, requests, sampling):
    return {done.sample_id: done.output_ids for done in engine.generate([requests], sampling)}


def test_a_real_model_answers_in_a_batch_as_transformers_does_alone_and_its_states_explain_it():
    tokenizer, reference = AutoTokenizer.from_pretrained(SMOLLM), AutoModelForCausalLM.from_pretrained(SMOLLM).float()
    questions = ["What is the capital of France?", "Write a long story about a lighthouse keeper and her dog."]
    prompts = [
        tokenizer.apply_chat_template([{"role": "user", "content": q}], add_generation_prompt=True)["input_ids"]
        for q in questions
    ]
    engine = cpu_engine(SMOLLM)
    requests = [GenerationRequest(str(i), np.array(prompt), 12) for i, prompt in enumerate(prompts)]
    done = sorted(engine.generate([requests], Sampling()), key=lambda completion: completion.sample_id)
    assert [completion.finish_reason for completion in done] == ["stop", "length"]

    head = read_head(target_of(SMOLLM)).float()
    for prompt, completion in zip(prompts, done, strict=True):
        tokens = reference.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
        assert prompt + completion.output_ids == tokens[0].tolist()

        (states,) = engine.extract([[ExtractionRequest("s", tokens[0].numpy(), len(prompt))]], [2, 15, 27])
        logprobs = (states.final @ head.T).log_softmax(-1)
        assert logprobs.argmax(-1).tolist() == completion.output_ids
        assert logprobs.amax(-1).tolist() == pytest.approx(completion.logprobs, abs=1e-3)


def test_aux_states_are_the_inputs_of_the_named_layers_in_a_padded_batch(tiny_model):
    reference, seen = AutoModelForCausalLM.from_pretrained(tiny_model), []
    for layer in (0, 4, 7):
        reference.model.layers[layer].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    requests = {
        r.sample_id: ExtractionRequest(r.sample_id, np.append(r.prompt_ids, [7, 8]), 1) for r in random_requests(5)
    }
    extracted = list(cpu_engine(tiny_model).extract([list(requests.values())], [0, 4, 7]))

    assert len(extracted) == 5
    for states in extracted:
        seen.clear()
        final = reference.model(torch.tensor(requests[states.sample_id].token_ids)[None]).last_hidden_state[0]
        torch.testing.assert_close(states.aux, torch.cat(seen, -1)[:-1])
        torch.testing.assert_close(states.final, final[:-1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.9, 0.8)], ids=["greedy", "sampled"])
def test_an_output_does_not_depend_on_its_batch(tiny_model, sampling):
    requests = random_requests(12)
    together = outputs(cpu_engine(tiny_model), requests, sampling)
    assert together == outputs(cpu_engine(tiny_model, batch_size=1), requests, sampling)
    assert len({len(output) for output in together.values()}) > 1


def test_each_request_samples_from_its_own_seed(tiny_model):
    requests = [GenerationRequest(name, np.array([0, 9]), 8, seed) for name, seed in [("a", 1), ("b", 1), ("c", 2)]]
    sampled = outputs(cpu_engine(tiny_model), requests, Sampling(1.0))
    assert sampled["a"] == sampled["b"] != sampled["c"]


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(1.0), [0.1, 0.6, 0.3]),
        (Sampling(0.5), [1 / 46, 36 / 46, 9 / 46]),
        (Sampling(1.0, 0.7), [0, 2 / 3, 1 / 3]),
        (Sampling(1e-300), [0, 1, 0]),
    ],
)
def test_sampling_follows_the_distribution(sampling, expected):
    logits = torch.tensor([0.1, 0.6, 0.3]).log().expand(1000, 3)
    tokens = choose_tokens(logits, sampling, torch.arange(0.5, 1000, dtype=torch.float64) / 1000)
    assert (tokens.bincount(minlength=3) / 1000).tolist() == pytest.approx(expected, abs=2e-3)


def test_a_missing_weight_is_an_error_and_not_a_random_one(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del weights["model.layers.3.mlp.up_proj.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(EngineError, match=r"layers\.3\.mlp\.up_proj"):
        outputs(cpu_engine(folder), random_requests(1), Sampling())
