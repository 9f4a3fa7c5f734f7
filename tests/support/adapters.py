import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def save_adapter(folder, base, *, seed=0, vocabulary=None, **options):
    """Saves a random LoRA as peft does, and gives the model with the adapter applied, unmerged."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    settings = {"r": 4, "lora_alpha": 2, "target_modules": ["v_proj", "down_proj"], "init_lora_weights": False}
    adapted = get_peft_model(model, LoraConfig(**settings | options)).eval()
    adapted.save_pretrained(folder)
    return adapted
