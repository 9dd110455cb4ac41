"""A GGUF's tokenizer gives transformers' ids. Tokens that are spelled out here are those of llama.cpp b9222."""

import json
import shutil
from dataclasses import replace

import gguf
import pytest
import sentencepiece
import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import snugfit
from snugfit.conversion.gguf import writer as gguf_module
from snugfit.conversion.gguf.probes import ORDINARY
from snugfit.conversion.gguf.reference import ReferenceTokenizer
from snugfit.conversion.gguf.vocabulary import Vocabulary
from tests.helpers.tiny import TEMPLATE, edit_json, make_model

SIZE = 400
CORPUS = ["the cat and the hat, that's 1234 of them", "parseHTTP then  the   end\n\n", "Hello world 12345"]
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + BLANKS
QWEN2 = LLAMA3.replace("{1,3}", "")
UPPER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = rf"{UPPER}*{LOWER}+|{UPPER}+{LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{BLANKS}"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    config = {"vocab_size": SIZE, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    return make_model(tmp_path_factory.mktemp("weights"), **config)


@pytest.fixture
def model(weights, tmp_path):
    """With no tokenizer."""
    return shutil.copytree(weights, tmp_path / "model", ignore=shutil.ignore_patterns("token*", "chat*"))


def byte_level(*patterns, alphabet=True, whole_word=None, **settings):
    """Its merges cross words, so that each way of splitting gives other tokens."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    initial = pre_tokenizers.ByteLevel.alphabet() if alphabet else []
    special = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(vocab_size=330, special_tokens=special, initial_alphabet=initial, show_progress=False)
    trained.train_from_iterator(CORPUS, trainer)
    described = json.loads(trained.to_str())["model"]
    if whole_word:
        described["vocab"][whole_word] = len(described["vocab"])
    tokenizer = Tokenizer(models.BPE(described["vocab"], list(map(tuple, described["merges"])), **settings))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not patterns)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, last])
    return tokenizer


def metaspace(prepend_scheme="first", byte_fallback=True):
    """The order of its ids is not that of its merges."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abc", "ab", "bc", "▁a"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    merges = [("b", "c"), ("▁", "a"), ("a", "b")]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=byte_fallback))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    return tokenizer


def changed(tokenizer, added=(), **parts):
    tokenizer.add_tokens(list(added))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


def template(single):
    return processors.TemplateProcessing(single, special_tokens=[("<unk>", 0), ("<s>", 1), ("</s>", 2)])


def save(tokenizer, model, **settings):
    settings = SPECIAL | {"chat_template": TEMPLATE} | settings
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings).save_pretrained(model)


def save_sentencepiece(model, **settings):
    with (model / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS),
            model_writer=file,
            vocab_size=320,
            model_type="bpe",
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            user_defined_symbols=["<ref>"],
            minloglevel=2,
            num_threads=1,
        )
    (model / "tokenizer_config.json").write_text(json.dumps(SPECIAL | {"tokenizer_class": "LlamaTokenizer"} | settings))


def fields_of(model):
    file = model.parent / "model.gguf"
    snugfit.convert(model, file, format="gguf", progress=False)
    fields = gguf.GGUFReader(file).fields
    return {key.removeprefix("tokenizer.").removeprefix("ggml."): field.contents() for key, field in fields.items()}


def tokens_of(fields, text):
    """By llama.cpp's rules, from the file."""
    vocabulary = Vocabulary(
        model=fields["model"],
        tokens=fields["tokens"],
        types=fields["token_type"],
        pre=fields["pre"],
        scores=fields.get("scores", []),
        merges=fields.get("merges", []),
        add_space_prefix=fields["add_space_prefix"],
        add_bos=fields["add_bos_token"],
        add_eos=fields["add_eos_token"],
        special_ids={"bos": fields["bos_token_id"], "eos": fields["eos_token_id"]},
        name=fields.get("general.name", ""),
    )
    return [fields["tokens"][index] for index in ReferenceTokenizer(vocabulary).encode(text, add_special=True)]


def stock_tokens(model, text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return tokenizer.convert_ids_to_tokens(tokenizer(text).input_ids)


@pytest.mark.parametrize(
    ("patterns", "name", "expected"),
    [
        ([], "gpt-2", "parseHT T P Ġ1234 5 Ġ Ġthe Ġhat , ĊĊ"),
        ([LLAMA3], "llama-bpe", "parseHT T P Ġ 12 3 4 5 Ġ Ġthe Ġhat , ĊĊ"),
        ([LLAMA3.replace(r"\p{L}+", r"\p{L}++")], "llama-bpe", "parseHT T P Ġ 12 3 4 5 Ġ Ġthe Ġhat , ĊĊ"),
        ([QWEN2], "qwen2", "parseHT T P Ġ 1 2 3 4 5 Ġ Ġthe Ġhat , ĊĊ"),
        ([TEKKEN], "tekken", "par s e HT T P Ġ 1 2 3 4 5 Ġ Ġthe Ġhat , ĊĊ"),
        (
            [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}"],
            "deepseek-coder",
            "parseHT T P Ġ 1 2 3 4 5 Ġ Ġthe Ġhat , Ċ Ċ",
        ),
    ],
)
def test_a_split_pattern_gets_its_name(model, patterns, name, expected):
    save(byte_level(*patterns), model)
    fields = fields_of(model)
    text = "parseHTTP 12345  the hat,\n\n"
    assert fields["pre"] == name
    assert tokens_of(fields, text) == stock_tokens(model, text) == expected.split()


@pytest.mark.parametrize(
    ("ignore_merges", "name", "expected"), [(True, "llama-bpe", ["xyz"]), (False, "smaug-bpe", ["x", "y", "z"])]
)
def test_ignore_merges_chooses_between_names(model, ignore_merges, name, expected):
    save(byte_level(LLAMA3, whole_word="xyz", ignore_merges=ignore_merges), model)
    fields = fields_of(model)
    assert (fields["pre"], tokens_of(fields, "xyz")) == (name, expected)


def test_a_vocabulary_without_merges_still_has_the_key_that_llama_cpp_requires(weights, tmp_path):
    fields = fields_of(shutil.copytree(weights, tmp_path / "model"))
    assert fields["merges"] and tokens_of(fields, "NO MERGES") == ["<s>", *"NOĠMERGES"]


@pytest.mark.parametrize("place", ["added_tokens.json", "added_tokens_decoder"])
def test_tokens_added_to_a_sentencepiece_model_reach_the_file(model, place):
    if place == "added_tokens.json":
        save_sentencepiece(model, additional_special_tokens=["<|im_end|>"])
        (model / place).write_text(json.dumps({"<|im_end|>": 320, "<think>": 321}))
    else:
        added = {320: {"content": "<|im_end|>", "special": True}, 321: {"content": "<think>", "special": False}}
        save_sentencepiece(model, added_tokens_decoder=added)
    fields = fields_of(model)
    assert fields["tokens"][320:323] == ["<|im_end|>", "<think>", "[PAD322]"]
    assert fields["token_type"][320:323] == [TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNUSED]
    assert fields["token_type"][:3] == [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL]
    assert fields["token_type"].count(TokenType.BYTE) == 256


@pytest.mark.parametrize("tokenizer_class", ["LlamaTokenizer", "TokenizersBackend", "SentencePieceBackend"])
def test_a_sentencepiece_model_gives_the_ids_of_the_class_that_reads_it(model, tokenizer_class):
    save_sentencepiece(model, tokenizer_class=tokenizer_class)
    fields = fields_of(model)
    text = CORPUS[0] + ORDINARY[-1] + "<ref>"
    assert fields["model"] == "llama" and tokens_of(fields, text) == stock_tokens(model, text)


@pytest.mark.parametrize(
    ("prepend_scheme", "expected", "is_noted"),
    [("first", "▁a bc </s> ▁ c", True), ("always", "▁a bc </s> ▁ c", True), ("never", "a bc </s> c", False)],
)
def test_sentencepiece_in_tokenizer_json_keeps_its_merge_order_and_prefix(
    model, caplog, prepend_scheme, expected, is_noted
):
    save(metaspace(prepend_scheme), model)
    fields = fields_of(model)
    assert tokens_of(fields, "abc</s>c") == expected.split()
    assert tokens_of(fields, "abc é") == stock_tokens(model, "abc é")
    assert caplog.text.count("SentencePiece's space") == int(is_noted)


@pytest.mark.parametrize("single", ["$A", "<s> $A", "$A </s>", "<s> $A </s>"])
def test_the_post_processor_decides_the_start_and_end_tokens(model, single):
    save(changed(byte_level(LLAMA3), post_processor=template(single)), model)
    assert tokens_of(fields_of(model), "a") == single.replace("$A", "a").split()


def test_phi3s_rstrip_is_kept(model):
    stripping = [AddedToken(token, rstrip=True, special=True) for token in ("</s>", "<|user|>")]
    save(changed(metaspace("always"), [*stripping, "<|endoftext|>"]), model, eos_token="<|endoftext|>")
    text = "<|user|>\n a<|endoftext|>\n"
    expected = ["<|user|>", "▁a", "<|endoftext|>", "▁", "<0x0A>"]
    assert tokens_of(fields_of(model), text) == stock_tokens(model, text) == expected


def test_end_of_turn_tokens_and_named_templates_reach_the_file(model):
    tokenizer = byte_level()
    first = tokenizer.get_vocab_size()
    tokenizer.add_special_tokens(["<|eot_id|>", "<done>", "<call>"])
    save(tokenizer, model, chat_template={"default": TEMPLATE, "tool_use": "tools"})
    edit_json(model / "generation_config.json", eos_token_id=[2, first, first + 1, first + 2])
    fields = fields_of(model)
    ends = [fields["tokens"][fields[f"{role}_token_id"]] for role in ("eos", "eot", "eom")]
    assert ends == ["</s>", "<done>", "<call>"]  # llama.cpp knows <|eot_id|> by its name
    assert (fields["chat_template"], fields["chat_template.tool_use"]) == (TEMPLATE, "tools")


def test_more_end_tokens_than_gguf_holds_are_refused(model):
    save(byte_level(), model)
    edit_json(model / "generation_config.json", eos_token_id=[2, 10, 11, 12])
    with pytest.raises(snugfit.InputError, match="eos_token_id lists more"):
        fields_of(model)


def test_a_gap_is_padded_with_a_name_that_no_token_has(model):
    symbols = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)} | {"[PAD259]": 260}
    save(changed(byte_level(), model=models.BPE(vocabulary, [])), model)
    fields = fields_of(model)
    assert fields["tokens"][259:262] == ["[PAD259]_", "[PAD259]", "[PAD261]"]
    assert len(set(fields["tokens"])) == SIZE


@pytest.mark.parametrize(
    ("make", "note"),
    [
        (lambda: changed(byte_level(QWEN2), normalizer=normalizers.NFC()), "does not normalize to NFC"),
        (lambda: byte_level(alphabet=False, unk_token="<unk>"), "drops bytes"),
        (lambda: byte_level(whole_word="<|end|>"), "takes '<|end|>' for an end token"),
        (lambda: changed(byte_level(), [f"<extra{n}>" for n in range(SIZE)]), "has no row for"),
    ],
)
def test_a_difference_on_odd_text_is_noted_once(model, caplog, make, note):
    save(make(), model)
    fields_of(model)
    assert len(caplog.messages) == 1 and note in caplog.text


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: byte_level(LLAMA3.replace("{1,3}", "{1,4}")), "pre_tokenizer"),
        (lambda: byte_level(QWEN2.replace("?i:", "?:")), "pre_tokenizer"),
        (lambda: byte_level(QWEN2, whole_word="xyz", ignore_merges=True), "ignore_merges is true.*'xyz'"),
        (lambda: byte_level(TEKKEN, whole_word="xyz"), "ignore_merges is false.*'xyz'"),
        (lambda: byte_level(dropout=0.1), "dropout"),
        (lambda: changed(byte_level(), pre_tokenizer=pre_tokenizers.ByteLevel()), "add_prefix_space"),
        (lambda: changed(byte_level(), normalizer=normalizers.NFKC()), "NFKC normalizer"),
        (lambda: changed(metaspace(), normalizer=normalizers.Replace("rare", "word")), "Replace normalizer"),
        (lambda: changed(byte_level(), [AddedToken("<x>", lstrip=True)]), "no lstrip for '<x>'"),
        (lambda: changed(metaspace(), [AddedToken("<x>", rstrip=True, special=True)]), "no rstrip for '<x>'"),
        (lambda: changed(byte_level(), [AddedToken("<x>", single_word=True)]), "no single_word for '<x>'"),
        (lambda: changed(byte_level(), post_processor=template("<s> <s> $A")), "post_processor"),
        (lambda: changed(byte_level(), post_processor=template("$A <unk>")), "post_processor"),
        (lambda: metaspace(byte_fallback=False), "byte_fallback"),
        (lambda: changed(metaspace(), model=models.Unigram([("<unk>", 0.0), ("a", -1.0)], 0)), "Unigram"),
        (lambda: changed(metaspace(), pre_tokenizer=pre_tokenizers.Whitespace()), "transformers gives"),
    ],
)
def test_what_a_gguf_cannot_reproduce_is_refused(model, make, cause):
    save(make(), model)
    with pytest.raises(snugfit.InputError, match=f"A GGUF cannot reproduce.*{cause}"):
        fields_of(model)
    assert not (model.parent / "model.gguf").exists()


def test_compress_refuses_before_any_work(model, out, fails_before_output):
    save(changed(byte_level(), normalizer=normalizers.Lowercase()), model)
    with pytest.raises(snugfit.InputError, match="Lowercase normalizer"):
        snugfit.compress(model, out, format="gguf")


@pytest.mark.parametrize(
    ("make", "damage"),
    [
        (byte_level, lambda fields: {"pre": "qwen2"}),
        (byte_level, lambda fields: {"merges": fields.merges[1:]}),
        (byte_level, lambda fields: {"add_bos": True}),
        (byte_level, lambda fields: {"types": [TokenType.NORMAL] * SIZE}),
        (metaspace, lambda fields: {"scores": [-score for score in fields.scores]}),
        (metaspace, lambda fields: {"add_space_prefix": False}),
        (lambda: metaspace("never"), lambda fields: {"add_space_prefix": True}),
    ],
)
def test_the_comparison_finds_a_wrong_field(model, monkeypatch, make, damage):
    translate = gguf_module.translate

    def damaged(*arguments):
        fields = translate(*arguments)
        return replace(fields, **damage(fields))

    monkeypatch.setattr(gguf_module, "translate", damaged)
    save(make(), model)
    with pytest.raises(snugfit.InputError, match="transformers gives"):
        fields_of(model)
