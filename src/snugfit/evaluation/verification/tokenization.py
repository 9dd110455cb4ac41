"""A checkpoint's tokenizer, chat template and end tokens beside its source's, by what each does."""

import zlib
from array import array
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.gguf.tokenizer import SPACE
from snugfit.evaluation.verification.findings import Findings
from snugfit.model.generation_config import declared_stop_tokens, generation_stop_tokens
from snugfit.model.tokenizer import Tokenizer, has_tokenizer
from snugfit.utils.machine import return_freed_memory

_TOKENS_PER_CHECKSUM = 1024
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
# The messages of each chat, with the template's variables.
_CHATS: dict[str, tuple[list[Any], dict[str, Any]]] = {
    "a question": ([_USER], {}),
    "a system message": ([{"role": "system", "content": "Be brief."}, _USER], {}),
    "several turns": (_TURNS, {}),
    "tools": (_TOOL_TURNS, {"tools": [{"type": "function", "function": _TOOL}]}),
    "an image": ([{"role": "user", "content": _PARTS}], {}),
    "thinking turned off": ([_USER], {"enable_thinking": False}),
}
_DATE = datetime(2025, 1, 1)  # for templates that write today's date


@dataclass(frozen=True)
class _Behaviour:
    """What one tokenizer does. This is kept in its place, since two tokenizers take as much memory as a block."""

    vocabulary: dict[str, int]
    added: set[str]  # split off a text before the merges, even if the vocabulary had them
    special: set[str]
    encoded: list[list[int]]  # the ids of each of _TEXTS
    pieces: list[list[int]]  # the same without the special tokens around them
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
    expected = _behaviour(source, source_vocab_size=None)
    return_freed_memory()
    actual = _behaviour(model, source_vocab_size=len(expected.vocabulary))
    return_freed_memory()
    if model.checkpoint.is_gguf or source.checkpoint.is_gguf:
        _compare_as_gguf(actual, expected, findings)
        return
    _compare_ids(actual, expected, findings)
    _compare_templates(actual, expected, findings)
    _compare_stop_tokens(actual, expected, findings)


def _compare_as_gguf(actual: _Behaviour, expected: _Behaviour, findings: Findings) -> None:
    """GGUF has no normalizer, and its own rules for end tokens and for spaces. Only what plain chats meet fails it."""
    spelled = {index: token.replace(SPACE, " ") for token, index in actual.vocabulary.items()}
    moved = []
    for token, index in expected.vocabulary.items():
        if index in spelled and spelled[index] != token.replace(SPACE, " "):
            moved.append(token)
    if moved:
        findings.problems.append(
            f"The tokenizer gives {len(moved):,} tokens other ids than the source's: {min(moved)!r}."
        )
    # Converters decide for themselves whether a text starts with BOS.
    pairs = zip(_TEXTS, actual.pieces, expected.pieces, strict=True)
    changed = [text for text, ids, source_ids in pairs if ids != source_ids]
    for text in changed[:1]:
        found = findings.problems if text == _TEXTS[0] else findings.warnings
        found.append(f"The tokenizer gives other ids than the source's for {text!r}.")

    templates = Findings([], [])
    _compare_templates(actual, expected, templates)
    asks_alike = expected.prompts["a question"] in (None, actual.prompts["a question"])
    findings.warnings += templates.warnings
    found = findings.warnings if asks_alike else findings.problems
    found += templates.problems

    missed = sorted(set(expected.stop_tokens).intersection(spelled).difference(actual.stop_tokens))
    if missed:
        found = findings.problems if missed == expected.stop_tokens else findings.warnings
        found.append(f"The source also ends an answer at the tokens {missed}.")


def _compare_stop_tokens(actual: _Behaviour, expected: _Behaviour, findings: Findings) -> None:
    tokens = actual.generation_stop_tokens
    source_tokens = expected.generation_stop_tokens
    if tokens == source_tokens:
        tokens = actual.stop_tokens
        source_tokens = expected.stop_tokens
    if tokens != source_tokens:
        findings.problems.append(f"The end tokens (eos_token_id) are {tokens}, and in the source {source_tokens}.")


def _compare_ids(actual: _Behaviour, expected: _Behaviour, findings: Findings) -> None:
    moved = [token for token, index in expected.vocabulary.items() if actual.vocabulary.get(token) != index]
    encodings = zip(_TEXTS, actual.encoded, expected.encoded, strict=True)
    changed_texts = [text for text, ids, source_ids in encodings if ids != source_ids]
    added = (actual.vocabulary.keys() - expected.vocabulary.keys()) | (actual.added - expected.added - actual.special)
    # A special token such as <pad> or <image> is in no ordinary text, unless it is spelt like a word.
    words = [token for token in added if token not in actual.special or token.strip().isalnum()]
    if moved:
        token = min(moved, key=expected.vocabulary.__getitem__)
        findings.problems.append(
            f"The tokenizer gives {len(moved):,} tokens other ids than the source's: "
            f"{token!r} is {actual.vocabulary.get(token)}, not {expected.vocabulary[token]}."
        )
    elif words:
        findings.problems.append(
            f"The tokenizer has {len(words):,} added tokens that the source's lacks, "
            f"so text with them gets other ids: {min(words)!r}."
        )
    elif changed_texts:
        findings.problems.append(f"The tokenizer gives other ids than the source's for {changed_texts[0]!r}.")
    elif actual.decoded != expected.decoded or actual.checksums != expected.checksums:
        findings.problems.append("The tokenizer has the source's vocabulary, but encodes or decodes it differently.")
    elif added:
        findings.warnings.append(f"The tokenizer has {len(added)} tokens that the source's lacks: {min(added)!r}.")


def _compare_templates(actual: _Behaviour, expected: _Behaviour, findings: Findings) -> None:
    changed = [chat for chat, prompt in expected.prompts.items() if prompt not in (None, actual.prompts[chat])]
    if expected.template is None:
        if actual.template is not None:
            findings.warnings.append("The source has no chat template to compare with.")
    elif actual.template is None:
        findings.problems.append("The chat template is missing, and the source has one.")
    elif changed:
        findings.problems.append(f"The chat template writes another prompt than the source's for {changed[0]}.")
    elif actual.template != expected.template:
        findings.warnings.append("The chat template is not the source's, though it wrote the same prompts.")


def _behaviour(meta_model: MetaModel, source_vocab_size: int | None) -> _Behaviour:
    """The checksums leave out ids beyond the source's vocabulary, so that added tokens do not change them."""
    tokenizer = Tokenizer(meta_model)
    backend = tokenizer.backend
    vocabulary = backend.get_vocab()
    ids = sorted(vocabulary.values())[:source_vocab_size]
    checksums = []
    for start in range(0, len(ids), _TOKENS_PER_CHECKSUM):
        piece = ids[start : start + _TOKENS_PER_CHECKSUM]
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
        pieces=[tokenizer.unlimited_ids(text) for text in _TEXTS],
        decoded=[tokenizer.decode(tokens) for tokens in encoded],
        checksums=checksums,
        template=backend.chat_template,
        prompts={chat: _prompt(backend, messages, variables) for chat, (messages, variables) in _CHATS.items()},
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
