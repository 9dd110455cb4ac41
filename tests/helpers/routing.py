"""Helps to bound each token's error in an MoE model. Where two experts nearly tie, rounding may choose either."""

import torch
import transformers

from tests.helpers.foreign import weights_of
from tests.helpers.tiny import random_ids


def token_errors(actual, expected):
    """The relative error of each token's logits, for a batch of one sequence."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1))[0]


@torch.no_grad()
def ids_without_router_ties(folder, length, margin):
    """Random tokens at each of which, in every block, the last chosen expert leads the next by `margin`.

    That is in standard deviations of the router's logits, in transformers' own model in float32. Tied tokens are drawn
    again rather than masked, because another choice of expert would reach later tokens through attention.
    """
    config = transformers.AutoConfig.from_pretrained(folder)
    ids = random_ids(length) % config.vocab_size
    top_k = getattr(config, "num_experts_per_tok", None)
    if not top_k:
        return ids
    ties = []

    def note_ties(router, inputs):
        logits = inputs[0].flatten(0, -2) @ router.weight.T
        ranked = logits.sort(descending=True).values
        lead = ranked[:, top_k - 1] - ranked[:, top_k]
        ties.append(lead < margin * logits.std())

    model = _float_model(folder, config)
    for name, module in model.named_modules():
        if name.endswith((".gate", ".router")):
            module.register_forward_pre_hook(note_ties)
    for seed in range(1, 500):
        ties.clear()
        model(ids)
        tied = torch.stack(ties).any(0)
        if not tied.any():
            return ids
        ids = torch.where(tied, random_ids(length, seed) % config.vocab_size, ids)
    raise AssertionError(f"no tokens clear a margin of {margin}")


def _float_model(folder, config):
    """transformers' model with the dequantized weights, since it cannot load all of these checkpoints itself."""
    vars(config).pop("quantization_config", None)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    weights = weights_of(folder)
    for name, parameter in model.state_dict().items():
        module_name, _, projection = name.rpartition(".")
        if not module_name.endswith(".experts"):
            parameter.copy_(weights[name])
            continue
        layers = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
        for index, expert in enumerate(parameter):
            expert.copy_(torch.cat([weights[f"{module_name}.{index}.{layer}.weight"] for layer in layers]))
    return model
