"""Derives a GGUF's tokenizer fields from the tokenizer that transformers built.

The tokenizer's files are not read again, because transformers combines five of them and some classes override them.
"""

import json
from dataclasses import replace
from typing import Any, NoReturn

from gguf import TokenType
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import decoders, models

from snugfit.checkpoint.gguf.splitters import SPLITTERS, Splitter
from snugfit.checkpoint.gguf.tokenizer import END_NAMES, PHI3_UNSTRIPPED, SPACE
from snugfit.conversion.gguf.probes import ORDINARY, shuffled_texts
from snugfit.conversion.gguf.reference import byte_token
from snugfit.conversion.gguf.vocabulary import BPE, SPM, Vocabulary
from snugfit.model.tokenizer import Tokenizer
from snugfit.utils.errors import InputError

_BYTES = frozenset(map(byte_token, range(256)))
_LOWEST_SCORE = -1e9
_NO_MERGES = ["[NO MERGES]"]  # llama.cpp requires one merge, and this one can never apply
_NOT_END_OF_TURN = ("<|endoftext|>", "<|end_of_text|>", "<|eom_id|>")
# The ways in which converters spell SentencePiece's handling of spaces.
_SPACE_NORMALIZERS = (
    {"type": "Prepend", "prepend": SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
    {"type": "Replace", "pattern": {"Regex": rf"\A{SPACE}"}, "content": 2 * SPACE},
)


def refuse(tokenizer: Tokenizer, reason: str) -> NoReturn:
    raise InputError(f"A GGUF cannot reproduce the tokenizer in {tokenizer.folder}: {reason}.")


def translate(tokenizer: Tokenizer, end_tokens: frozenset[int]) -> Vocabulary:
    backend = tokenizer.backend
    tokens, types = _tokens(tokenizer)
    if hasattr(backend, "backend_tokenizer"):
        vocabulary = _from_tokenizers(tokenizer, tokens, types)
    elif hasattr(backend, "sp_model"):
        vocabulary = _from_sentencepiece(tokenizer, tokens, types)
    else:
        refuse(tokenizer, f"{type(backend).__name__} is built on neither tokenizers nor SentencePiece")
    before, after = _added_around_text(tokenizer)
    templates = backend.chat_template or {}
    return replace(
        vocabulary,
        add_bos=bool(before),
        add_eos=bool(after),
        special_ids=_special_ids(tokenizer, tokens, end_tokens, before, after),
        chat_templates={"default": templates} if isinstance(templates, str) else templates,
        name="Model with Phi-3's tokenizer" if _strips_like_phi3(tokenizer) else "",
    )


def _tokens(tokenizer: Tokenizer) -> tuple[list[str], list[TokenType]]:
    """The token and its type for each row of the embedding."""
    backend = tokenizer.backend
    size = tokenizer.vocabulary_size
    ids = backend.get_vocab()
    added = backend.added_tokens_decoder
    by_id = {index: token for token, index in ids.items()} | {index: token.content for index, token in added.items()}
    beyond_embedding = [index for index in by_id if index >= size and index not in added]
    if beyond_embedding:
        refuse(tokenizer, f"it has token {max(beyond_embedding)}, and the model's vocab_size is {size}")
    tokens = []
    types = []
    unknown = backend.unk_token_id
    has_other_role = unknown in (backend.bos_token_id, backend.eos_token_id)
    for index in range(size):
        token = by_id.get(index)
        kind = TokenType.NORMAL
        if not token:
            kind = TokenType.UNUSED
            token = f"[PAD{index}]"
            while token in ids:  # llama.cpp aborts on two tokens with one text
                token += "_"
        elif index in added and index == unknown and not has_other_role:
            kind = TokenType.UNKNOWN
        elif index in added:
            kind = TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED
        tokens.append(token)
        types.append(kind)
    return tokens, types


def _from_tokenizers(tokenizer: Tokenizer, tokens: list[str], types: list[TokenType]) -> Vocabulary:
    serialized = json.loads(tokenizer.backend.backend_tokenizer.to_str())
    model = serialized["model"]
    if model["type"] != "BPE":
        refuse(tokenizer, f"its model is {model['type']}, and only BPE can be written")
    for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(setting):
            refuse(tokenizer, f"llama.cpp has no {setting}")
    byte_level = [step for step in _steps(serialized["pre_tokenizer"]) if step["type"] == "ByteLevel"]
    for step in _steps(serialized["normalizer"]):
        # Nearly all text is in NFC already. The comparison notes the rest.
        if step["type"] != "NFC" and (byte_level or step not in _SPACE_NORMALIZERS):
            refuse(tokenizer, f"llama.cpp would not apply its {step['type']} normalizer")
    if any(step["add_prefix_space"] for step in byte_level):
        refuse(tokenizer, "llama.cpp has no add_prefix_space for byte-level BPE")
    if byte_level:
        merges = [f"{left} {right}" for left, right in model["merges"] if " " not in left + right]
        pre = _splitter_name(tokenizer, model)
        return Vocabulary(BPE, tokens, types, pre=pre, merges=merges or _NO_MERGES)
    if not model["byte_fallback"]:
        refuse(tokenizer, "it is not byte-level and has no byte_fallback, which llama.cpp needs")
    # llama.cpp joins the pair that makes the token of highest score, so an earlier merge must score higher.
    scores: dict[str, float] = {}
    for rank, (left, right) in enumerate(model["merges"]):
        scores.setdefault(left + right, float(-rank))
    return _spm(tokenizer, tokens, types, scores)


def _from_sentencepiece(tokenizer: Tokenizer, tokens: list[str], types: list[TokenType]) -> Vocabulary:
    """For the tokenizer classes, mostly remote code, that call the SentencePiece library."""
    model = ModelProto.FromString(tokenizer.backend.sp_model.serialized_model_proto())
    if model.trainer_spec.model_type != TrainerSpec.BPE:
        kind = TrainerSpec.ModelType.Name(model.trainer_spec.model_type).title()
        refuse(tokenizer, f"its model is {kind}, and only BPE can be written")
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == piece.NORMAL}
    return _spm(tokenizer, tokens, types, scores)


def _steps(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Flattens a normalizer or pre-tokenizer, which may be a nested Sequence, into its steps."""
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    key = "normalizers" if "normalizers" in step else "pretokenizers"
    return [leaf for child in step[key] for leaf in _steps(child)]


def _spm(tokenizer: Tokenizer, tokens: list[str], types: list[TokenType], scores: dict[str, float]) -> Vocabulary:
    missing = _BYTES.difference(tokens)
    if missing:
        refuse(tokenizer, f"its byte_fallback lacks {min(missing)}, and llama.cpp aborts on text that it cannot spell")
    types = list(types)
    for index, token in enumerate(tokens):
        if token in _BYTES:
            types[index] = TokenType.BYTE
        elif types[index] == TokenType.USER_DEFINED and SPACE in token and token in scores:
            types[index] = TokenType.NORMAL  # merges reach it, and only a normal token is printed with spaces
        elif types[index] == TokenType.NORMAL and len(token) > 1 and token not in scores:
            # SentencePiece's user-defined pieces are not always listed as added tokens.
            is_taken_whole = SPACE not in token and index in tokenizer.unlimited_ids(token)
            types[index] = TokenType.USER_DEFINED if is_taken_whole else TokenType.NORMAL
    return Vocabulary(
        SPM,
        tokens,
        types,
        scores=[scores.get(token, _LOWEST_SCORE) for token in tokens],
        add_space_prefix=tokenizer.backend.tokenize("a")[0].startswith(SPACE),
    )


def _splitter_name(tokenizer: Tokenizer, model: dict[str, Any]) -> str:
    """The name of llama.cpp's pre-tokenizer that splits text alike. Equal patterns are spelled in many ways."""
    pre_tokenizer = tokenizer.backend.backend_tokenizer.pre_tokenizer
    words = {}
    for text in [*ORDINARY, *shuffled_texts()]:
        words[text] = [word for word, _ in pre_tokenizer.pre_tokenize_str(text)]
    names = [name for name, splitter in SPLITTERS.items() if all(splitter.words(text) == words[text] for text in words)]
    if not names:
        refuse(tokenizer, f"its pre_tokenizer splits text unlike each of llama.cpp's {', '.join(SPLITTERS)}")
    for name in names:
        splitter = SPLITTERS[name]
        if splitter.ignore_merges == model["ignore_merges"]:
            return name
        word = _word_that_merges_miss(tokenizer, model, splitter)
        if word is None:
            return name
    setting = json.dumps(model["ignore_merges"])
    refuse(tokenizer, f"ignore_merges is {setting}, unlike in llama.cpp's {name}, which changes the ids of {word!r}")


def _word_that_merges_miss(tokenizer: Tokenizer, model: dict[str, Any], splitter: Splitter) -> str | None:
    """A word that is one token but that the merges do not produce. ignore_merges matters only if there is one."""
    merging = models.BPE(model["vocab"], [tuple(pair) for pair in model["merges"]])
    added = tokenizer.backend.get_added_vocab()
    for token in model["vocab"]:
        if token not in added and len(merging.tokenize(token)) > 1:
            word = decoders.ByteLevel().decode([token])
            if splitter.words(word) == [token]:
                return word
    return None


def _added_around_text(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that add_bos_token, add_eos_token and the post-processor together put before and after every text."""
    encoded = tokenizer.backend("a", return_special_tokens_mask=True)
    mask = encoded.special_tokens_mask
    if 0 not in mask:
        refuse(tokenizer, "it has no token for 'a'")
    text_start = mask.index(0)
    text_end = len(mask) - mask[::-1].index(0)
    before = encoded.input_ids[:text_start]
    after = encoded.input_ids[text_end:]
    _check_added(tokenizer, before, "bos", tokenizer.backend.bos_token_id)
    _check_added(tokenizer, after, "eos", tokenizer.backend.eos_token_id)
    return before, after


def _check_added(tokenizer: Tokenizer, added: list[int], role: str, role_id: int | None) -> None:
    if not added:
        return
    if len(added) > 1 or role_id not in (None, added[0]):
        names = tokenizer.backend.convert_ids_to_tokens(added)
        refuse(tokenizer, f"its post_processor adds {names}, where llama.cpp can add only the {role}_token")
    if added[0] >= tokenizer.vocabulary_size:
        refuse(tokenizer, f"it adds token {added[0]} to every text, and the model does not have it")


def _special_ids(
    tokenizer: Tokenizer, tokens: list[str], end_tokens: frozenset[int], before: list[int], after: list[int]
) -> dict[str, int]:
    backend = tokenizer.backend
    ends = sorted(index for index in end_tokens if index < len(tokens))
    candidates = {
        # llama.cpp's default BOS is token 11, so a model that has no BOS token gets its EOS token there.
        "bos": [*before, backend.bos_token_id, backend.eos_token_id, *ends],
        "eos": [*after, backend.eos_token_id, *ends],
        "unk": [backend.unk_token_id],
        "pad": [backend.pad_token_id],
    }
    ids = {}
    for role, choices in candidates.items():
        known = [index for index in choices if index is not None and index < len(tokens)]
        if known:
            ids[role] = known[0]
    if "eos" not in ids:
        refuse(tokenizer, "it has no eos_token, so llama.cpp would end answers at an ordinary token")
    # GGUF has two more fields for end tokens. Those that llama.cpp knows by name need none, so they come last.
    others = [index for index in ends if index != ids["eos"] and tokens[index] not in _NOT_END_OF_TURN]
    others.sort(key=lambda index: tokens[index] in END_NAMES)
    lost = [tokens[index] for index in others[2:] if tokens[index] not in END_NAMES]
    if lost:
        refuse(tokenizer, f"eos_token_id lists more end tokens than GGUF holds, so llama.cpp would run past {lost}")
    return ids | dict(zip(("eot", "eom"), others, strict=False))


def _strips_like_phi3(tokenizer: Tokenizer) -> bool:
    """Whether added tokens strip the whitespace after them, which llama.cpp does only for a model named Phi-3."""
    rstrip_of = {}
    for index, token in tokenizer.backend.added_tokens_decoder.items():
        if index < tokenizer.vocabulary_size:
            rstrip_of[token.content] = token.rstrip
    # llama.cpp aborts if a model of that name lacks any of these four tokens.
    has_phi3_tokens = rstrip_of.keys() >= {"</s>", *PHI3_UNSTRIPPED}
    return has_phi3_tokens and any(rstrip_of[token] for token in rstrip_of.keys() - PHI3_UNSTRIPPED)
