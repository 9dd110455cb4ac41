"""Random weights under which a fault shows in the logits, and rounding to 8 bits hardly does."""

import torch

from tiny_sizes import FIRST_BYTE, FIRST_SPARE

GAINS = (1.0, 0.7, 0.5, 0.35, 0.25)  # of each matrix; the first that survives rounding to 8 bits is taken
MAX_ROUNDING_KL = 0.005
MAX_ROUNDING_ERROR = 0.03
LOGIT_SPREAD = 2.0
# One for each seed. The next is tried while the model is chaotic, or an answer is repetitive or nearly tied.
EMBEDDING_GAINS = (1.0, 3.0, 6.0, 0.5)
# Means under which a recurrent state lasts for many tokens, and a sink takes a real share of attention.
MEANS = {"A_log": -1.5, "dt_bias": -1.0, "sinks": 2.0}


def logits_of(model, ids):
    return model(input_ids=ids[None], use_cache=False).logits[0].float()


def draw(name, initial, gain):
    noise = torch.randn(initial.shape)
    leaf = name.rpartition(".")[2]
    if leaf in MEANS:
        return MEANS[leaf] + 0.5 * noise
    if initial.squeeze().ndim < 2:
        return initial + 0.15 * noise
    fan_in = initial.shape[-1] if initial.ndim == 3 else initial[0].numel()
    return gain * noise / fan_in**0.5


def randomize(model, initial, gain, seed):
    """With a gain of 1, each layer keeps the scale of its input. No parameter stays at a neutral 0 or 1."""
    torch.manual_seed(seed)
    buffers = dict(model.named_buffers())
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):  # the experts of each token id
            tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, : tensor.shape[1]])
        elif name in buffers and tensor.ndim > 1:  # a mask, or a table that follows from the config
            continue
        elif tensor.is_floating_point() and not name.endswith((".eps", "running_var", "inv_freq")):
            tensor.copy_(draw(name, initial[name], gain))
    for module in model.modules():
        # Attention that does not scale its scores leaves that to the norm of its queries.
        query_norm = getattr(getattr(module, "q_norm", None), "weight", None)
        if query_norm is not None and getattr(module, "scaling", None) == 1:
            query_norm.div_(len(query_norm) ** 0.5)


def final_norm(model, ids):
    """The weight of the last norm that a forward pass calls, if it has one."""
    called = []
    hooks = [
        module.register_forward_hook(lambda module, *_: called.append(module.weight))
        for module in model.modules()
        if isinstance(getattr(module, "weight", None), torch.Tensor) and module.weight.ndim == 1
    ]
    logits_of(model, ids)
    for hook in hooks:
        hook.remove()
    return called[-1] if called else None


def center_head(model, head, ids):
    """Much of a random model's last hidden state is the same for every token, and would always pick one answer."""
    inputs = []
    hook = head.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    logits_of(model, ids)
    hook.remove()
    if inputs:
        common = torch.nn.functional.normalize(inputs[0].flatten(0, -2).mean(0), dim=0)
        head.weight -= torch.outer(head.weight @ common, common)


def shape_logits(model, ids, embedding_gain):
    """Makes greedy answers varied, and free of special tokens."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if not hasattr(head, "weight") or not hasattr(embedding, "weight"):
        return
    head.weight.normal_(std=embedding_gain * head.weight.shape[1] ** -0.5)
    if head.weight is not embedding.weight:
        embedding.weight.normal_(std=embedding_gain)
        head.weight.mul_(LOGIT_SPREAD / logits_of(model, ids).std())
    elif (norm := final_norm(model, ids)) is not None:
        # A tied model would repeat its last token, unless the final norm flips about half of the signs.
        norm.add_(LOGIT_SPREAD / embedding_gain * torch.randn(norm.shape) - 1)
    center_head(model, head, ids)
    head.weight[:FIRST_BYTE] *= 0.25
    head.weight[FIRST_SPARE:] *= 0.25


def relative_error(logits, expected):
    """Of the median token, since rounding sends a few tokens to other experts."""
    return ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


def rounding_loss(model, ids):
    """A random model may be chaotic, and would then fail with any quantizer."""
    exact = logits_of(model, ids)
    matrices = [weight for weight in model.parameters() if weight.ndim > 1]
    originals = [weight.clone() for weight in matrices]
    for weight in matrices:
        scale = weight.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        weight.div_(scale).round_().mul_(scale)
    rounded = logits_of(model, ids)
    for weight, original in zip(matrices, originals, strict=True):
        weight.copy_(original)
    kl = torch.kl_div(rounded.log_softmax(-1), exact.log_softmax(-1), log_target=True).sum(-1).mean()
    return {"rounding_kl": kl.item(), "rounding_error": relative_error(rounded, exact)}


def choose_weights(model, seed):
    initial = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    ids = torch.randint(FIRST_BYTE, FIRST_SPARE, (192,), generator=torch.Generator().manual_seed(0))
    for gain in GAINS:
        randomize(model, initial, gain, seed)
        if model.config.is_encoder_decoder:
            return {"gain": gain}
        shape_logits(model, ids, EMBEDDING_GAINS[seed])
        loss = rounding_loss(model, ids)
        if loss["rounding_kl"] < MAX_ROUNDING_KL and loss["rounding_error"] < MAX_ROUNDING_ERROR:
            return {"gain": gain, "chaotic": False, **loss}
    return {"gain": gain, "chaotic": True, **loss}
