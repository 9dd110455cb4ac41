"""Makes a tiny random model of a type of transformers, and stock transformers' answers for it. It needs no snugfit."""

import shutil

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tiny_configs import model_class, tiny_config
from tiny_sizes import BOS, EOS, FIRST_BYTE, FIRST_SPARE, PAD, VOCABULARY
from tiny_weights import EMBEDDING_GAINS, choose_weights, logits_of

# A character is a token. The first prompt is past every window, and the second crosses them as it is answered.
PROMPTS = ("Seven boats left the harbour at dawn, and two", "Rain, then?")
NEW_TOKENS = 24
MAX_PARAMETERS = 20_000_000
MIN_DISTINCT_TOKENS = 8
TIE = 5e-4  # a margin, as a share of the logits' spread, that float32 rounding may overturn
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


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
    notes = {"parameters": model.num_parameters(), "seed": seed, **choose_weights(model, seed)}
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


def make_with_seed(model_type, folder, tokenizer, seed):
    notes = save_model(model_type, folder, seed)
    if notes["encoder_decoder"]:
        return notes
    model = read_model(model_type, folder)
    reference = reference_of(model, tokenizer)
    save_file(reference, reference_path(folder))
    prompts = range(len(PROMPTS))
    answers = [reference[f"tokens.{index}"].tolist() for index in prompts]
    cached = [cached_tokens(model, reference[f"ids.{index}"]) for index in prompts]
    return notes | {
        "distinct_tokens": min(len(set(answer)) for answer in answers),
        "min_margin": min(reference[f"margins.{index}"].min().item() for index in prompts),
        "causal": is_causal(model, reference),
        "cache_agrees": cached == answers,
        "cached_tokens": cached,
    }


def is_good_test(notes):
    return not notes["chaotic"] and notes["distinct_tokens"] >= MIN_DISTINCT_TOKENS and notes["min_margin"] >= TIE


@torch.no_grad()
def make(model_type, folder):
    """Writes the model to `folder` and its reference beside it, and returns notes about it."""
    shutil.rmtree(folder, ignore_errors=True)
    reference_path(folder).unlink(missing_ok=True)
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(folder)
    attempts = []
    for seed in range(len(EMBEDDING_GAINS)):
        notes = make_with_seed(model_type, folder, tokenizer, seed)
        if notes["encoder_decoder"] or is_good_test(notes):
            return notes
        attempts.append(notes)
    if calm := [notes for notes in attempts if not notes["chaotic"]]:
        best = max(calm, key=lambda notes: notes["distinct_tokens"])
    else:
        best = min(attempts, key=lambda notes: notes["rounding_kl"])
    return make_with_seed(model_type, folder, tokenizer, best["seed"])
