"""Reading GGUF. The gguf library writes the files, and it and stock transformers say what they hold."""

import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import snugfit
from snugfit.checkpoint.gguf.files import choose_files
from snugfit.checkpoint.gguf.header import GgufFile, read_header
from snugfit.checkpoint.gguf.metadata import Metadata
from snugfit.checkpoint.gguf.tokenizer import GgufTokenizer
from snugfit.checkpoint.locate import locate
from snugfit.checkpoint.reader import Checkpoint
from snugfit.config.gguf_types import GGUF_SCHEMES
from tests.helpers.gguf_files import write_idefics3_projector, write_llama
from tests.helpers.hub import NAME
from tests.helpers.tiny import DIMENSIONS, make_model, random_ids, relative_error, stock, stock_logits
from tests.helpers.vision_families import _SIGLIP, _save, _tokenizer, noise, stock_answer, worst_error

IDS = random_ids(24)
HELLO = [{"role": "user", "content": "Hello"}]
_LAYERS = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("wide"), hidden_size=256, intermediate_size=512)


@pytest.fixture(scope="module")
def q8(llama, tmp_path_factory):
    return write_llama(llama, tmp_path_factory.mktemp("q8") / "tiny-Q8_0.gguf", lambda name: "Q8_0")


def logits(model, **options):
    with snugfit.load(model, **{"dtype": "float32", "device": "cpu"} | options) as loaded:
        return loaded.logits(IDS)


@torch.no_grad()
def library_logits(folder, path):
    """Those of stock transformers, with the matrices that the gguf library gives."""
    model = stock(folder)
    for tensor in gguf.GGUFReader(path).tensors:
        values = torch.from_numpy(np.array(gguf.dequantize(tensor.data, tensor.tensor_type)))
        *block, layer, _ = tensor.name.split(".")
        if layer in ("attn_q", "attn_k"):
            values = values.unflatten(0, (-1, model.config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        modules = {"token_embd": "model.embed_tokens", "output": "lm_head"}
        if block:
            modules = {name: f"model.layers.{block[1]}.{module}" for name, module in _LAYERS.items()}
        if layer in modules:
            model.get_submodule(modules[layer]).weight.copy_(values)
    return model(torch.as_tensor(IDS).view(1, -1)).logits[0]


def test_every_packed_type_gives_the_librarys_logits_on_every_path(wide, tmp_path, in_threads):
    types = iter([*GGUF_SCHEMES, "Q4_K", "Q6_K", "Q4_K"])
    path = write_llama(wide, tmp_path / "mixed.gguf", lambda name: next(types))
    expected = library_logits(wide, path)
    assert set(snugfit.inspect(path).schemes) == set(GGUF_SCHEMES)
    assert relative_error(logits(path), expected) < 1e-5
    assert relative_error(logits(path, tensor_parallel_size=2), expected) < 1e-5
    assert relative_error(logits(path, dtype="auto"), expected) < 0.05


def test_other_types_are_read_as_floats_with_a_note(wide, tmp_path, caplog):
    types = {"attn_q": "IQ3_S", "attn_k": "BF16", "ffn_up": "F16", "ffn_down": "IQ2_XS", "token_embd": "TQ2_0"}
    path = write_llama(wide, tmp_path / "rare.gguf", lambda name: types.get(name.split(".")[-2], "Q8_0"))
    assert relative_error(logits(path), library_logits(wide, path)) < 1e-5
    assert "cannot stay packed" in caplog.text
    assert "2 in IQ3_S" in caplog.text
    inspection = snugfit.inspect(path)
    assert inspection.schemes["IQ2_XS"] == 2
    assert inspection.bytes == sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)


def test_a_split_file_opens_by_any_part_or_by_its_folder(llama, tmp_path):
    write_llama(llama, tmp_path / "tiny.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert relative_error(logits(second), stock_logits(llama, IDS)) < 1e-5
    assert Checkpoint(tmp_path).folder == Checkpoint(first).folder
    third.unlink()
    with pytest.raises(snugfit.InputError, match=f"lacks {third.name}"):
        snugfit.inspect(first)
    with pytest.raises(snugfit.InputError, match="is one of 3 parts"):
        snugfit.inspect(first.rename(tmp_path / "renamed.gguf"))


def test_every_command_takes_a_file(q8, llama, cli, out):
    with snugfit.load(q8) as model, snugfit.load(llama) as original:
        assert model.chat(HELLO, max_tokens=1).prompt_tokens == original.chat(HELLO, max_tokens=1).prompt_tokens
    assert snugfit.plan(q8).parameters == snugfit.plan(llama).parameters
    assert cli("convert", q8, out, "--format", "bf16", "--allow-lossy").status == 0
    assert relative_error(stock_logits(out, IDS), library_logits(llama, q8)) < 0.02
    assert not list(out.glob("gguf*"))
    before = q8.read_bytes()
    assert cli("convert", q8, q8, "--format", "gguf", "--overwrite").status == 2
    assert q8.read_bytes() == before


def test_a_files_failure_and_licence_are_kept(llama, tmp_path, cli, out):
    def edit(writer):
        writer.add_array("snugfit.problems", ["It is too lossy."])
        writer.add_license("cc-by-nc-4.0")

    home = tmp_path / "home"
    home.mkdir()
    (home / "LICENSE").write_text("Not for sale.")
    path = write_llama(llama, home / "tiny.gguf", edit=edit)
    assert "failed its verification. It is too lossy." in cli("run", path, "Hi").err
    assert not (Checkpoint(path).folder / "LICENSE").exists()  # a file may lie among anything
    snugfit.convert(home, out, format="bf16", allow_lossy=True, progress=False)
    assert snugfit.inspect(out).problems
    assert (out / "LICENSE").read_text() == "Not for sale."
    assert "license: cc-by-nc-4.0" in (out / "README.md").read_text()


def test_an_adapter_beside_a_gguf_is_not_passed_over(q8, tmp_path):
    shutil.copy(q8, tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    (tmp_path / "adapter_model.safetensors").touch()
    assert locate(tmp_path) == tmp_path


def test_verify_and_eval_tell_a_good_file_from_a_bad_one(q8, llama, tmp_path):
    verdict = snugfit.verify(q8, against=llama, progress=False)
    assert verdict.passed
    assert not verdict.warnings
    coarse = write_llama(llama, tmp_path / "coarse.gguf", lambda name: "Q4_0")
    _, good, worse = snugfit.eval([llama, q8, coarse], progress=False).models
    assert 0 < 20 * good.kl < worse.kl
    ternary = write_llama(llama, tmp_path / "t.gguf", lambda name: "TQ2_0" if "0.ffn_down" in name else "Q8_0")
    assert not any("differs from" in line for line in snugfit.verify(ternary, against=llama, progress=False).problems)
    other_rope = write_llama(llama, tmp_path / "rope.gguf", edit=lambda writer: writer.add_rope_freq_base(10100.0))
    assert "RoPE has other frequencies" in snugfit.verify(other_rope, against=llama, progress=False).problems[0]


def test_a_hub_name_with_a_type_downloads_only_that_file(hub, q8, llama, monkeypatch):
    hub.files = {"tiny-Q8_0.gguf": q8.read_bytes(), "tiny-Q4_0.gguf": b"other", "README.md": b"A card."}
    name = f"{NAME}:q8_0"
    assert snugfit.inspect(name).schemes == {"Q8_0": 16}
    assert snugfit.plan(name).parameters == snugfit.plan(llama).parameters
    assert not hub.sent
    expected = logits(name)
    assert hub.sent == {"tiny-Q8_0.gguf"}
    with pytest.raises(snugfit.InputError, match=r"has no Q4_K_M\. Name one of Q4_0, Q8_0"):
        snugfit.inspect(NAME)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert torch.equal(logits(name), expected)
    with pytest.raises(snugfit.InputError, match="The cache lacks weights"):
        snugfit.load(f"{NAME}:Q4_0")


def test_an_mmproj_beside_the_file_gives_the_originals_logits_for_an_image(tmp_path, caplog):
    folder = tmp_path / "original"
    folder.mkdir()
    tokens = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>", "global": "<global-img>"}
    tokenizer = _tokenizer(folder, "<image>", tokens | {"end_of_utterance_token": "<end_of_utterance>"})
    sizes = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 48}}
    images = transformers.Idefics3ImageProcessorPil(**sizes)
    images.save_pretrained(folder)
    processor = transformers.Idefics3Processor(images, tokenizer, 9, tokenizer.chat_template)
    vision = _SIGLIP | {"model_type": "idefics3_vision"}
    config = transformers.Idefics3Config(text_config=DIMENSIONS, vision_config=vision, image_token_id=260)
    config.pad_token_id = 0
    original = _save(folder, config)
    chat = [{"role": "user", "content": [{"type": "image", "image": noise(64, 40, seed=0)}]}]
    expected = stock_answer(original, processor, chat)

    path = write_llama(folder, tmp_path / "tiny-F32.gguf")
    assert snugfit.verify(path, against=folder, progress=False).kl < 1e-6  # the language model by itself
    write_idefics3_projector(folder, tmp_path / "mmproj-tiny-F32.gguf")
    with snugfit.load(path, dtype="float32") as model:
        assert worst_error(model.logits(**expected.inputs)[0], expected.logits) < 1e-4
        assert model.chat(chat, max_tokens=6, temperature=0, ignore_eos=True).token_ids == expected.tokens
    write_idefics3_projector(folder, tmp_path / "mmproj-tiny-F32.gguf", kind="resampler")
    assert Checkpoint(path).config["model_type"] == "llama"
    assert "takes only text" in caplog.text


@pytest.mark.parametrize(
    ("files", "wanted", "parts", "projector"),
    [
        ("m-Q4_K_M m-Q4_K_S m-UD-Q4_K_M mmproj-BF16 mmproj-F16", None, "m-Q4_K_M", "mmproj-F16"),
        ("m-Q4_K_XL m-UD-Q4_K_M m-IQ4_XS imatrix", "q4_k_m", "m-UD-Q4_K_M", None),
        ("m.Q6_K m.Q6_K_L m.BF16 m.F16", "F16", "m.F16", None),
        ("Q8/m-Q8_0-00002-of-00002 Q8/m-Q8_0-00001-of-00002", "Q8_0", "Q8/m-Q8_0-00001-of-00002", None),
        ("a-4b-Q8_0 b-4b-Q8_0 mmproj-b-4b-f16 mmproj-F16", "a-4b-Q8_0.gguf", "a-4b-Q8_0", None),
        ("gemma-3-4b-it-q4_0 mmproj-model-f16-4B", None, "gemma-3-4b-it-q4_0", "mmproj-model-f16-4B"),
        ("m-Q8_0-imatrix eagle3-m-Q8_0 mmproj-F16", "Q8_0", "m-Q8_0-imatrix", "mmproj-F16"),
        ("a-4b-Q8_0 b-4b-Q8_0 mmproj-b-4b-f16", "b-4b-Q8_0.gguf", "b-4b-Q8_0", "mmproj-b-4b-f16"),
    ],
)
def test_files_are_chosen_as_repositories_name_them(files, wanted, parts, projector):
    chosen = choose_files("here", [f"{name}.gguf" for name in files.split()], wanted)
    assert chosen.parts[0] == f"{parts}.gguf"
    assert chosen.projector == (projector and f"{projector}.gguf")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda writer: writer.add_string("general.architecture", "rwkv7"), "has the architecture 'rwkv7'"),
        (lambda writer: writer.add_tokenizer_pre("unheard-of"), "splits text as 'unheard-of'"),
        (lambda writer: writer.add_head_count(0), "do not fit together"),
        (lambda writer: writer.add_head_count_kv(4), "attn_k.weight has 64 rows"),
        (lambda writer: writer.add_tensor("blk.0.attn_q.scale", np.ones(1, np.float32)), "blk.0.attn_q.scale"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused_by_name(llama, tmp_path, edit, message):
    with pytest.raises(snugfit.InputError, match=message):
        snugfit.inspect(write_llama(llama, tmp_path / "tiny.gguf", edit=edit))


def test_a_download_that_was_cut_short_or_is_a_web_page_is_named(q8, tmp_path):
    path = tmp_path / "tiny.gguf"
    for content, message in (
        (q8.read_bytes()[:-100], "is cut short: it ends at byte"),
        (q8.read_bytes()[:500], "ends inside its header"),
        (b"<!doctype html>", "is not a GGUF file"),
    ):
        path.write_bytes(content)
        with pytest.raises(snugfit.InputError, match=message):
            snugfit.inspect(path)
    assert snugfit.inspect(shutil.copy(q8, tmp_path / "sha256-0123")).format == "gguf"


@settings(max_examples=150)
@given(position=st.integers(0, 6000), value=st.integers(0, 255))
def test_a_damaged_header_is_read_or_refused_with_a_reason(q8, position, value):
    content = bytearray(q8.read_bytes())
    content[position] = value
    file = GgufFile(q8, lambda offset, size: bytes(content[offset : offset + size]), len(content))
    try:
        header = read_header(file)
    except snugfit.InputError as error:
        assert str(q8) in str(error)
    else:
        assert all(tensor.offset + tensor.nbytes <= len(content) for tensor in header.tensors.values())


def test_a_sentencepiece_vocabulary_gives_that_librarys_ids(tmp_path):
    import sentencepiece

    lines = [f"The {n} quick foxes jumped over {n * n} lazy dogs,  and  then slept." for n in range(60)]
    options = {"model_type": "bpe", "vocab_size": 360, "byte_fallback": True, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_prefix=tmp_path / "spm", **options)
    library = sentencepiece.SentencePieceProcessor(str(tmp_path / "spm.model"))
    ids = range(library.vocab_size())
    kinds = [gguf.TokenType.UNKNOWN, gguf.TokenType.CONTROL, gguf.TokenType.CONTROL] + [gguf.TokenType.BYTE] * 256
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list([library.id_to_piece(index) for index in ids])
    writer.add_token_scores([library.get_score(index) for index in ids])
    writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * (len(ids) - len(kinds)))
    writer.add_bos_token_id(library.bos_id())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()

    GgufTokenizer(Metadata([GgufFile.local(tmp_path / "vocabulary.gguf")])).save(tmp_path, {})
    tokenizer = transformers.TokenizersBackend.from_pretrained(tmp_path)
    for text in (lines[7], "  then   dogs slept over foxes\n", "Café 你好 \U0001f642"):
        assert tokenizer(text).input_ids == library.encode(text, add_bos=True)
        assert tokenizer.decode(library.encode(text)) == text
