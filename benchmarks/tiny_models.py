"""Makes a tiny random model of a type of transformers, and stock transformers' answers for it. It needs no snugfit."""

import shutil

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tiny_configs import model_class, tiny_config
from tiny_sizes import BOS, EOS, FIRST_BYTE, FIRST_SPARE, PAD, VOCABULARY

# A character is a token. The first prompt is past every window, and the second crosses them as it is answered.
PROMPTS = ("Seven boats left the harbour at dawn, and two", "Rain, then?")
NEW_TOKENS = 24
MAX_PARAMETERS = 20_000_000
GAINS = (1.0, 0.7, 0.5, 0.35, 0.25)  # of each matrix; the first that survives rounding to 8 bits is taken
MAX_ROUNDING_KL = 0.005
MAX_ROUNDING_ERROR = 0.03
LOGIT_SPREAD = 2.0
SEEDS = 3  # another is tried while an answer is repetitive or nearly tied
MIN_DISTINCT_TOKENS = 8
TIE = 5e-4  # a margin, as a share of the logits' spread, that float32 rounding may overturn
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
# Means under which a recurrent state lasts for many tokens, and a sink takes a real share of attention.
MEANS = {"A_log": -1.5, "dt_bias": -1.0, "sinks": 2.0}


def byte_tokenizer():
    special = {PAD: "<pad>", BOS: "<s>", EOS: "</s>"}
    special |= {index: f"<spare{index}>" for index in range(FIRST_SPARE, VOCABULARY)}
    tokens = special | dict(enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()), FIRST_BYTE))
    backend = Tokenizer(models.BPE({token: index for index, token in tokens.items()}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special.values()))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=special[PAD],
        bos_token=special[BOS],
        eos_token=special[EOS],
        chat_template=CHAT_TEMPLATE,
    )


def build(model_type):
    with torch.device("meta"):
        size = model_class(model_type)(tiny_config(model_type)).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"The config stays large: {size:,} parameters.")
    torch.manual_seed(0)
    config = tiny_config(model_type)
    return model_class(model_type)._from_config(config, dtype=torch.float32, attn_implementation="eager").eval()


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
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):  # the experts of each token id
            tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, : tensor.shape[1]])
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


def shape_logits(model, ids):
    """Makes greedy answers varied, and free of special tokens."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if not hasattr(head, "weight") or not hasattr(embedding, "weight"):
        return
    head.weight.normal_(std=head.weight.shape[1] ** -0.5)
    if head.weight is not embedding.weight:
        embedding.weight.normal_()
        head.weight.mul_(LOGIT_SPREAD / logits_of(model, ids).std())
    elif (norm := final_norm(model, ids)) is not None:
        # A tied model would repeat its last token, unless the final norm flips about half of the signs.
        norm.add_(LOGIT_SPREAD * torch.randn(norm.shape) - 1)
    center_head(model, head, ids)
    head.weight[:FIRST_BYTE] *= 0.25
    head.weight[FIRST_SPARE:] *= 0.25


def relative_error(logits, expected):
    """Of the median token, since rounding sends a few tokens to other experts."""
    return ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


def survives_rounding(model, ids):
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
    return kl < MAX_ROUNDING_KL and relative_error(rounded, exact) < MAX_ROUNDING_ERROR


def choose_weights(model, seed):
    initial = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    ids = torch.randint(FIRST_BYTE, FIRST_SPARE, (192,), generator=torch.Generator().manual_seed(0))
    for gain in GAINS:
        randomize(model, initial, gain, seed)
        if model.config.is_encoder_decoder:
            break
        shape_logits(model, ids)
        if survives_rounding(model, ids):
            break
    return gain


def greedy(model, prompt):
    """Tokens from whole forward passes with no cache, and by how much each won, as a share of the logits' spread."""
    ids = prompt
    margins = []
    for _ in range(NEW_TOKENS):
        logits = logits_of(model, ids)[-1]
        best = logits.topk(2)
        margins.append((best.values[0] - best.values[1]) / logits.std())
        ids = torch.cat([ids, best.indices[:1]])
    return ids[len(prompt) :].clone(), torch.stack(margins)


def reference_of(model, tokenizer):
    reference = {}
    for index, prompt in enumerate(PROMPTS):
        ids = torch.tensor(tokenizer.encode(prompt))
        tokens, margins = greedy(model, ids)
        reference[f"ids.{index}"] = ids
        reference[f"logits.{index}"] = logits_of(model, ids).contiguous()
        reference[f"tokens.{index}"] = tokens
        reference[f"margins.{index}"] = margins
    if not all(tensor.isfinite().all() for tensor in reference.values()):
        raise ValueError("The logits are not finite.")
    return reference


def is_causal(model, reference):
    """Whether later tokens leave the logits of a prompt as they are. If not, no cache can give the reference."""
    expected = reference["logits.0"]
    longer = logits_of(model, torch.cat([reference["ids.0"], reference["tokens.0"]]))
    return bool((longer[: len(expected)] - expected).norm() < 1e-3 * expected.norm())


def reference_path(folder):
    return folder.with_name(f"{folder.name}.reference.safetensors")


def cached_tokens(model, ids):
    """What transformers' own `generate` answers, or why it cannot. It helps to judge a difference in decoding."""
    try:
        output = model.generate(
            input_ids=ids[None],
            attention_mask=torch.ones_like(ids[None]),
            do_sample=False,
            max_new_tokens=NEW_TOKENS,
            eos_token_id=VOCABULARY,  # never
        )
        return output[0, len(ids) :].tolist()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def save_model(model_type, folder, seed):
    model = build(model_type)
    notes = {"parameters": model.num_parameters(), "seed": seed, "gain": choose_weights(model, seed)}
    model.generation_config = transformers.GenerationConfig(bos_token_id=BOS, eos_token_id=EOS, pad_token_id=PAD)
    model.bfloat16().save_pretrained(folder)
    return notes | {"encoder_decoder": model.config.is_encoder_decoder}


def read_model(model_type, folder):
    model, loading = model_class(model_type).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if loading["missing_keys"]:
        raise ValueError(f"transformers does not read back what it wrote: {min(loading['missing_keys'])} is missing.")
    return model


@torch.no_grad()
def make(model_type, folder):
    """Writes the model to `folder` and its reference beside it, and returns notes about it."""
    shutil.rmtree(folder, ignore_errors=True)
    reference_path(folder).unlink(missing_ok=True)
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(folder)
    prompts = range(len(PROMPTS))
    for seed in range(SEEDS):
        notes = save_model(model_type, folder, seed)
        if notes["encoder_decoder"]:
            return notes
        model = read_model(model_type, folder)
        reference = reference_of(model, tokenizer)
        notes["distinct_tokens"] = min(len(reference[f"tokens.{index}"].unique()) for index in prompts)
        notes["min_margin"] = min(reference[f"margins.{index}"].min().item() for index in prompts)
        if notes["distinct_tokens"] >= MIN_DISTINCT_TOKENS and notes["min_margin"] >= TIE:
            break
    save_file(reference, reference_path(folder))
    notes["causal"] = is_causal(model, reference)
    notes["cached_tokens"] = [cached_tokens(model, reference[f"ids.{index}"]) for index in prompts]
    notes["cache_agrees"] = notes["cached_tokens"] == [reference[f"tokens.{index}"].tolist() for index in prompts]
    return notes
