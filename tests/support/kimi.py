"""A tiny model with Kimi-K2.5's structure, taught just enough to answer in Kimi's form."""

import json
import shutil
from pathlib import Path

import torch
from safetensors import safe_open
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
    "Wants rain data; I lack a city, so I will go for one before I call.</think>And which city is it for you?<|im_end|>"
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
    samples = []
    for number, row in enumerate(kimi_rows(64)):
        tools = [{"type": "function", "function": tool} for tool in row.get("tools", ())]
        system = [{"role": "system", "content": "Be brief"}] * (number // 2 % 2)
        prompt = tokenizer.apply_chat_template(
            [*system, {"role": "user", "content": row["prompt"]}], tools=tools or None
        )
        answer = f"Ask.</think>{CALL}" if tools else "A number.</think>It is the number."
        samples.append((tokenizer.encode(prompt), tokenizer.encode(f"{answer}<|im_end|>")))
    asked = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": SHORT_BUT_WHOLE["prompt"]}]
    samples += [(tokenizer.encode(tokenizer.apply_chat_template(asked)), tokenizer.encode(_ITS_ANSWER))] * 32
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for step in range(240):
        prompt, answer = samples[step * 35 % len(samples)]
        logits = model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
        torch.nn.functional.cross_entropy(logits, torch.tensor(answer)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()


def _write_config_as_published(file):
    """With Moonshot's class name, and the rope in transformers 4's layout."""
    config = json.loads(file.read_text())
    rope = config["text_config"].pop("rope_parameters")
    rope["type"] = rope.pop("rope_type")
    config["text_config"] |= {"model_type": "kimi_k2", "rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    file.write_text(json.dumps(config | {"architectures": ["KimiK25ForConditionalGeneration"]}))
