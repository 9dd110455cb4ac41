"""LoRA adapters that PEFT makes and saves, with PEFT's own logits for them."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.helpers.tiny import random_ids, stock

IDS = random_ids(24)


def make_adapter(base, folder, model=None, seed=0, **options):
    """Every trainable tensor gets noise, as if it had been trained. Returns the PEFT model."""
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options)
    adapted = get_peft_model(model or stock(base), config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.05
    adapted.save_pretrained(folder)
    return adapted


@torch.no_grad()
def logits_of(model, ids=IDS):
    return model(input_ids=ids).logits


def peft_logits(base, adapter, ids=IDS):
    """Those of the adapter as PEFT loads it from its files."""
    return logits_of(PeftModel.from_pretrained(stock(base), adapter), ids)
