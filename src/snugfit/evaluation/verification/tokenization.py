"""A checkpoint's tokenizer, chat template and end tokens beside its source's, by what each does."""

import zlib
from array import array
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from snugfit.architectures.meta_model import MetaModel
from snugfit.evaluation.verification.findings import Findings
from snugfit.model.generation_config import declared_stop_tokens, generation_stop_tokens
from snugfit.model.tokenizer import Tokenizer, has_tokenizer
from snugfit.utils.machine import return_freed_memory

_TOKENS_A_TEXT = 1024
_TEXTS = (
    "The Harbour's wall wasn't built in 1847; I'M sure it cost 1234567.89.",
    " A leading space,  two spaces,\ta tab,\r\nand lines.\n\n\n",
    "def f(x):\n    return {'a': [x ** 2, -1]}  # TODO",
    "Caf\u00e9 cafe\u0301 \ufb01 \uff21 \u0416\u0443\u043a \u4f60\u597d\u3002 \u0633\u0644\u0627\u0645 \U0001f642",
)
_USER = {"role": "user", "content": " What is the time?\n"}
_TURNS = [_USER, {"role": "assistant", "content": "Noon."}, _USER]
_TOOL = {"name": "clock", "description": "Tells the time.", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "clock", "arguments": {"zone": "UTC"}}}
_TOOL_TURNS = [
    _USER,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "name": "clock", "content": "12:00"},
]
_PARTS = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
# Each with the template's variables.
_CHATS: dict[str, tuple[list[Any], dict[str, Any]]] = {
    "a question": ([_USER], {}),
    "a system message": ([{"role": "system", "content": "Be brief."}, _USER], {}),
    "several turns": (_TURNS, {}),
    "tools": (_TOOL_TURNS, {"tools": [{"type": "function", "function": _TOOL}]}),
    "an image": ([{"role": "user", "content": _PARTS}], {}),
    "thinking turned off": ([_USER], {"enable_thinking": False}),
}
_DATE = datetime(2025, 1, 1)  # for templates that write today's


@dataclass(frozen=True)
class _Behaviour:
    """Of one tokenizer. Two at once would take as much memory as a block."""

    vocabulary: dict[str, int]
    added: set[str]  # cut out of a text before the merges, even if the vocabulary had them
    special: set[str]
    encoded: list[list[int]]  # _TEXTS
    decoded: list[str]
    checksums: list[int]  # of the vocabulary, decoded and encoded again, which tries the merges
    template: object
    prompts: dict[str, str | None]  # None where the template refuses the chat
    stop_tokens: list[int]
    generation_stop_tokens: list[int]


def compare_tokenizers(model: MetaModel, source: MetaModel, findings: Findings) -> None:
    if not has_tokenizer(source.checkpoint.folder):
        findings.warnings.append("The source has no tokenizer to compare with.")
        return
    if not has_tokenizer(model.checkpoint.folder):
        findings.problems.append("The tokenizer is missing, and the source has one.")
        return
    theirs = _behaviour(source, None)
    return_freed_memory()
    ours = _behaviour(model, len(theirs.vocabulary))
    return_freed_memory()
    _compare_ids(ours, theirs, findings)
    _compare_templates(ours, theirs, findings)
    for tokens, source_tokens in (
        (ours.generation_stop_tokens, theirs.generation_stop_tokens),
        (ours.stop_tokens, theirs.stop_tokens),
    ):
        if tokens != source_tokens:
            findings.problems.append(f"The end tokens (eos_token_id) are {tokens}, and in the source {source_tokens}.")
            break


def _compare_ids(ours: _Behaviour, theirs: _Behaviour, findings: Findings) -> None:
    moved = [token for token, index in theirs.vocabulary.items() if ours.vocabulary.get(token) != index]
    split = [text for text, a, b in zip(_TEXTS, ours.encoded, theirs.encoded, strict=True) if a != b]
    added = (ours.vocabulary.keys() - theirs.vocabulary.keys()) | (ours.added - theirs.added - ours.special)
    # A special token such as <pad> or <image> is in no ordinary text, unless it is spelt like a word.
    words = [token for token in added if token not in ours.special or token.strip().isalnum()]
    if moved:
        token = min(moved, key=theirs.vocabulary.__getitem__)
        findings.problems.append(
            f"The tokenizer gives {len(moved):,} tokens other ids than the source's: "
            f"{token!r} is {ours.vocabulary.get(token)}, not {theirs.vocabulary[token]}."
        )
    elif words:
        findings.problems.append(
            f"The tokenizer has {len(words):,} added tokens that the source's lacks, "
            f"so text with them gets other ids: {min(words)!r}."
        )
    elif split:
        findings.problems.append(f"The tokenizer gives other ids than the source's for {split[0]!r}.")
    elif ours.decoded != theirs.decoded or ours.checksums != theirs.checksums:
        findings.problems.append("The tokenizer has the source's vocabulary, but encodes or decodes it differently.")
    elif added:
        findings.warnings.append(f"The tokenizer has {len(added)} tokens that the source's lacks: {min(added)!r}.")


def _compare_templates(ours: _Behaviour, theirs: _Behaviour, findings: Findings) -> None:
    if theirs.template is None:
        if ours.template is not None:
            findings.warnings.append("The source has no chat template to compare with.")
    elif ours.template is None:
        findings.problems.append("The chat template is missing, and the source has one.")
    elif changed := [chat for chat, prompt in theirs.prompts.items() if prompt not in (None, ours.prompts[chat])]:
        findings.problems.append(f"The chat template writes another prompt than the source's for {changed[0]}.")
    elif ours.template != theirs.template:
        findings.warnings.append("The chat template is not the source's, though it wrote the same prompts.")


def _behaviour(meta_model: MetaModel, size: int | None) -> _Behaviour:
    """`size` is that of the source's vocabulary."""
    tokenizer = Tokenizer(meta_model)
    backend = tokenizer.backend
    vocabulary = backend.get_vocab()
    ids = sorted(vocabulary.values())[:size]
    checksums = []
    for start in range(0, len(ids), _TOKENS_A_TEXT):
        piece = ids[start : start + _TOKENS_A_TEXT]
        text = tokenizer.decode(piece, skip_special=False)
        checksums.append(zlib.crc32(array("q", tokenizer.unlimited_ids(text))))
        checksums.append(zlib.crc32(text.encode(errors="replace")))
    encoded = [backend(text, verbose=False).input_ids for text in _TEXTS]
    added = backend.added_tokens_decoder.values()
    return _Behaviour(
        vocabulary=vocabulary,
        added={token.content for token in added},
        special={token.content for token in added if token.special},
        encoded=encoded,
        decoded=[tokenizer.decode(tokens) for tokens in encoded],
        checksums=checksums,
        template=backend.chat_template,
        prompts={chat: _prompt(backend, *arguments) for chat, arguments in _CHATS.items()},
        stop_tokens=sorted(declared_stop_tokens(meta_model, tokenizer)),
        generation_stop_tokens=sorted(generation_stop_tokens(meta_model)),
    )


def _prompt(backend: Any, messages: list[Any], variables: dict[str, Any]) -> str | None:
    try:
        return backend.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, strftime_now=_DATE.strftime, **variables
        )
    except Exception:  # a template may raise anything, and many refuse tools, images or a system message
        return None
