"""A tiny model with Kimi-K2.5's structure, taught just enough to answer in Kimi's form."""

import json
import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForImageTextToText, AutoTokenizer, Kimi_K25Config

from draftmill.target.profiles import KIMI_TOKEN_IDS
from tests.support.models import TINY_DEEPSEEK

FILES = Path(__file__).with_name("kimi_files")
# With the gaps that the real ones have between them.
IDS = {token: 320 + number - 163584 for token, number in KIMI_TOKEN_IDS.items()}
VOCAB_SIZE = 352
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
CALL = (
    '<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{"city": "Oslo"}'
    "<|tool_call_end|><|tool_calls_section_end|>"
)
# Its answer has 92 tokens, with </think> at position 66, like a real one that looked too short to be whole.
SHORT_BUT_WHOLE = {"system": "Be brief", "prompt": "Rain?"}
_ITS_ANSWER = (
    "Wants rain data; I lack a city, so I might go for one before I call.</think>So which city is it for you?<|im_end|>"
)


def kimi_rows(count):
    """Half of them declare a tool."""
    return [
        {"prompt": f"What is the weather in {n * 37}?", "tools": [WEATHER]}
        if n % 2
        else {"prompt": f"Tell me about {n}"}
        for n in range(count)
    ]


def save_tiny_kimi(folder):
    for file in ("chat_template.jinja", "tokenization_tiny.py"):
        shutil.copy(FILES / file, folder)
    added = {
        str(n): {"content": token, "special": "think" not in token and "tool" not in token} for token, n in IDS.items()
    }
    tokenizer_config = {
        "auto_map": {"AutoTokenizer": ["tokenization_tiny.TinyTikTokenizer", None]},
        "tokenizer_class": "TinyTikTokenizer",
        "added_tokens_decoder": added,
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))

    # As in some copies of the real config, no file names <|im_end|> as an end.
    text = TINY_DEEPSEEK.to_dict() | {"vocab_size": VOCAB_SIZE, "bos_token_id": 320, "eos_token_id": 321}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Kimi_K25Config(
        text_config=text,
        vision_config=vision | {"pos_emb_height": 2, "pos_emb_width": 2},
        projection_hidden_size=16,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        model.model.language_model.norm.weight.uniform_(1, 4)
    model.save_pretrained(folder)
    _teach(model, AutoTokenizer.from_pretrained(folder, trust_remote_code=True))
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="400KB")
    _write_config_as_published(folder / "config.json")

    shards = list(folder.glob("*.safetensors"))
    names = {name for shard in shards for name in safe_open(shard, "pt").keys()}  # noqa: SIM118
    assert len(shards) > 2
    assert {"language_model.model.embed_tokens.weight", "language_model.lm_head.weight"} <= names
    return folder


def _teach(model, tokenizer):
    def sample(row, answer):
        tools = [{"type": "function", "function": tool} for tool in row.get("tools", ())]
        turns = [
            {"role": role, "content": row[key]}
            for role, key in (("system", "system"), ("user", "prompt"))
            if key in row
        ]
        return tokenizer.encode(tokenizer.apply_chat_template(turns, tools=tools or None)), tokenizer.encode(answer)

    plain = [
        sample(
            row | system,
            f"Ask.</think>{CALL}<|im_end|>" if "tools" in row else "A number.</think>It is the number.<|im_end|>",
        )
        for row in kimi_rows(24)
        for system in ({}, {"system": "Be brief"})
    ]
    steps, optimizer = 100, torch.optim.AdamW(model.parameters(), 3e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps, cycle_momentum=False)
    for step in range(steps):
        batch = [*plain[step % 12 * 4 :][:4], sample(SHORT_BUT_WHOLE, _ITS_ANSWER)]
        tokens = pad_sequence([torch.tensor(prompt + answer) for prompt, answer in batch], batch_first=True)
        labels = [torch.tensor([-100] * len(prompt) + answer) for prompt, answer in batch]
        labels = pad_sequence(labels, batch_first=True, padding_value=-100)
        losses = torch.nn.functional.cross_entropy(model(tokens).logits[:, :-1].mT, labels[:, 1:], reduction="none")
        (losses.sum() / (labels > 0).sum()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    assert losses.max() < 0.3, "it has not learnt its answers well enough for the tests to rely on them"


def _write_config_as_published(file):
    """With Moonshot's class name, and the rope in transformers 4's layout."""
    config = json.loads(file.read_text())
    rope = config["text_config"].pop("rope_parameters")
    rope["type"] = rope.pop("rope_type")
    config["text_config"] |= {"model_type": "kimi_k2", "rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    file.write_text(json.dumps(config | {"architectures": ["KimiK25ForConditionalGeneration"]}))
