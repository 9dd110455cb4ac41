"""The conversation formats that the original LLaVA models were trained with. Their folders hold no chat template."""

from typing import NamedTuple

from snugfit.checkpoint.reader import Checkpoint

# Each turn's images come first, as in training.
_PRELUDE = (
    "{% macro text(m) %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content if part.type == 'image' %}{{ 'IMAGE\\n' }}{% endfor %}"
    "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}{% endif %}{% endmacro %}"
    "{% set system = text(messages[0]) if messages[0].role == 'system' else SYSTEM %}"
    "{% set turns = messages | rejectattr('role', 'eq', 'system') | list %}"
)
_VICUNA = (
    "{{ system }} {% for m in turns %}"
    "{{ 'USER: ' ~ text(m) ~ ' ' if m.role == 'user' else 'ASSISTANT: ' ~ text(m) ~ '</s>' }}{% endfor %}"
    "{{ 'ASSISTANT:' if add_generation_prompt }}"
)
_INSTRUCT = (
    "{% for m in turns %}{% if m.role == 'user' %}{{ '<s>' if system and not loop.first }}[INST] "
    "{{ '<<SYS>>\\n' ~ system ~ '\\n<</SYS>>\\n\\n' if system and loop.first }}{{ text(m) }} [/INST]"
    "{% else %}{{ ' ' ~ text(m) ~ ' </s>' }}{% endif %}{% endfor %}"
)
_CHATML = (
    "{{ '<|im_start|>system\\n' ~ system ~ '<|im_end|>' }}{% for m in turns %}"
    "{{ '<|im_start|>' ~ m.role ~ '\\n' ~ text(m) ~ '<|im_end|>' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
_YI_VOCAB_SIZE = 64000


class Conversation(NamedTuple):
    template: str
    system_prompt: str


# By the names that LLaVA's code gives them.
CONVERSATIONS = {
    "llava_v1": Conversation(
        _VICUNA,
        "A chat between a curious human and an artificial intelligence assistant. "
        "The assistant gives helpful, detailed, and polite answers to the human's questions.",
    ),
    "llava_llama_2": Conversation(
        _INSTRUCT,
        "You are a helpful language and vision assistant. You are able to understand the visual content that the "
        "user provides, and assist the user with a variety of tasks using natural language.",
    ),
    "mistral_instruct": Conversation(_INSTRUCT, ""),
    "chatml_direct": Conversation(_CHATML, "Answer the questions."),
}


def conversation_name(checkpoint: Checkpoint) -> str:
    config = checkpoint.stored_config
    if config["model_type"] == "llava_mistral":
        return "mistral_instruct"
    if config.get("vocab_size") == _YI_VOCAB_SIZE:
        return "chatml_direct"
    names = f"{config.get('_name_or_path')} {checkpoint.folder.resolve()}".lower()
    return "llava_llama_2" if "llama-2" in names or "llama_2" in names else "llava_v1"


def conversation_template(checkpoint: Checkpoint) -> str:
    conversation = CONVERSATIONS[conversation_name(checkpoint)]
    image = "<im_start><image><im_end>" if checkpoint.stored_config.get("mm_use_im_start_end") else "<image>"
    prelude = _PRELUDE.replace("IMAGE", image).replace("SYSTEM", repr(conversation.system_prompt))
    return prelude + conversation.template
