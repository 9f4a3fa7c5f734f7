"""A random Llama of Kimi's width and four layers. It gives the pipeline Kimi's bytes at a real server's speed."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from draftmill.runtime.devices import default_device, release_memory

KIMI = {"hidden_size": 7168, "intermediate_size": 18432, "num_attention_heads": 64, "vocab_size": 163_840}
REHEARSAL = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": 49_280}


def save_wide_target(folder: Path, tokenizer_from: str, sizes: dict[str, int]) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_from)
    tokenizer.add_tokens([f"<|unused{number}|>" for number in range(sizes["vocab_size"] - len(tokenizer))])
    tokenizer.save_pretrained(folder)
    special = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = LlamaConfig(**sizes, **special, head_dim=128, num_hidden_layers=4, max_position_embeddings=4096)
    torch.manual_seed(0)
    with default_device():
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    release_memory()
