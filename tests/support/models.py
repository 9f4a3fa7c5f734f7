"""Real transformers models, small enough to run in milliseconds."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, DeepseekV3Config, LlamaConfig, PreTrainedTokenizerFast

from draftmill.recipe import TargetSettings
from draftmill.target.resolve import resolve_target

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 320
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.content == 'refuse me' %}{{ raise_exception('not this one') }}{% endif %}"
    "<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
TINY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "initializer_range": 0.04,
}
# Kimi-K2.5's code path: MLA and YaRN. Every layer is dense.
TINY_DEEPSEEK = DeepseekV3Config(
    **TINY | {"num_key_value_heads": 4},
    q_lora_rank=32,
    kv_lora_rank=16,
    qk_nope_head_dim=16,
    qk_rope_head_dim=8,
    v_head_dim=16,
    first_k_dense_replace=8,
    moe_layer_freq=1,
    rope_parameters={
        "rope_type": "yarn",
        "rope_theta": 5e4,
        "factor": 4.0,
        "original_max_position_embeddings": 128,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
)


def tiny_tokenizer(template=TEMPLATE):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|bos|>", "<|end|>", "<|turn|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "user assistant system What is the sum of these numbers? Tell me a story about number question please"
    core.train_from_iterator([text], trainer)
    # Like Llama's, it adds a BOS of its own on top of the template's.
    core.post_processor = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[("<|bos|>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|bos|>", eos_token="<|end|>", chat_template=template
    )


def save_tiny_model(folder, config=None, *, seed=0, template=TEMPLATE, **save_options):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config or LlamaConfig(**TINY))
    # Many stop tokens, so that a random model ends some answers and runs out of room in others.
    model.generation_config.eos_token_id = [1, *range(300, 308)]
    with torch.no_grad():
        # A norm of all ones would hide a final state taken before it.
        model.base_model.norm.weight.uniform_(1, 8)
    model.save_pretrained(folder, **save_options)
    tiny_tokenizer(template).save_pretrained(folder)
    return folder


def target_of(model):
    return resolve_target(TargetSettings(model=str(model)))[0]
