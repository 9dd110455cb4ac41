"""`compress` to GGUF. The gguf library and transformers' own GGUF reader judge the files."""

import gguf
import pytest
import torch
import transformers

import snugfit
from snugfit.conversion.gguf.tensors import GgufTensor
from tests.compression.test_resume import stop_at
from tests.helpers.gguf_families import GGUF_FAMILIES
from tests.helpers.tiny import FAMILIES, QUICK, make_model, random_ids, relative_error, stock_logits

RTN = {"algorithm": "rtn", "progress": False}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its rows are whole superblocks."""
    return make_model(tmp_path_factory.mktemp("wide"), hidden_size=256, noise=0.5)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "out.gguf"


def tensors_in(file):
    return {tensor.name.removesuffix(".weight"): tensor for tensor in gguf.GGUFReader(file).tensors}


def types_in(file):
    return {name: tensor.tensor_type.name for name, tensor in tensors_in(file).items() if len(tensor.shape) > 1}


def test_the_name_alone_gives_q4_k_m_which_is_no_larger_and_better_than_rounding(wide, file, data, tmp_path):
    report = snugfit.compress(wide, file, data=data, **QUICK)
    assert (report.passed, report.format, report.scheme, report.bytes) == (True, "gguf", "Q4_K_M", file.stat().st_size)
    assert gguf.GGUFReader(file).fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert set(types_in(file).values()) <= {"Q4_K", "Q5_K", "Q6_K", "Q8_0"}

    rounded = snugfit.compress(wide, tmp_path / "rounded.gguf", data=data, **QUICK | RTN)
    assert 0.98 * rounded.bytes < report.bytes <= rounded.bytes
    assert report.kl < rounded.kl

    ids = random_ids(24)
    read = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)
    assert relative_error(read(ids).logits, stock_logits(wide, ids)) < 0.3


# The types are those that llama-quantize gives this model.
@pytest.mark.parametrize(
    ("scheme", "embedding", "queries", "values", "downs"),
    [
        ("q3_k_m", "Q3_K", "Q3_K", ["Q5_K", "Q5_K"], ["Q4_K", "Q4_K"]),
        ("Q5_K", "Q5_K", "Q5_K", ["Q5_K", "Q6_K"], ["Q5_K", "Q6_K"]),
        ("iq4_xs", "IQ4_XS", "IQ4_XS", ["IQ4_XS", "IQ4_XS"], ["IQ4_XS", "IQ4_XS"]),
    ],
)
def test_without_calibration_a_mix_has_the_types_of_llama_cpp(wide, out, scheme, embedding, queries, values, downs):
    assert snugfit.compress(wide, out, scheme=scheme, **RTN).passed
    types = types_in(out / "model.gguf")
    assert (types["token_embd"], types["output"], types["blk.0.attn_q"]) == (embedding, "Q6_K", queries)
    assert [types[f"blk.{index}.attn_v"] for index in (0, 1)] == values
    assert [types[f"blk.{index}.ffn_down"] for index in (0, 1)] == downs


def test_short_rows_fall_back_to_blocks_of_32_with_a_note(llama, file, caplog):
    snugfit.compress(llama, file, ignore="model.layers.1.self_attn.o_proj", **RTN)
    types = types_in(file)
    assert [types[f"blk.0.{name}"] for name in ("attn_q", "ffn_down")] == ["Q5_0", "Q4_K"]
    assert types["blk.1.attn_output"] == "BF16"
    assert "fall back from Q4_K to Q5_0" in caplog.text and "rows of 128, which are no multiple of 256" in caplog.text


def test_bits_chooses_a_type_for_each_tensor(wide, file, data):
    with pytest.raises(snugfit.InputError, match=r"the least that GGUF takes is 2\.9"):
        snugfit.compress(wide, file, bits=2.7, data=data, **QUICK)
    report = snugfit.compress(wide, file, bits=4.0, data=data, **QUICK)
    matrices = [tensor for tensor in tensors_in(file).values() if len(tensor.shape) > 1]
    mean_bits = 8 * sum(tensor.n_bytes for tensor in matrices) / sum(tensor.n_elements for tensor in matrices)
    assert report.passed and 3.9 < mean_bits <= 4.0
    assert len({kind for name, kind in types_in(file).items() if name.startswith("blk.")}) > 1


@pytest.mark.slow
def test_a_stopped_run_writes_the_same_file(wide, file, data, tmp_path, monkeypatch):
    stop_at(monkeypatch, "block-2", wide, file, data=data)
    assert snugfit.compress(wide, file, data=data, **QUICK).resumed_layers == 1
    snugfit.compress(wide, tmp_path / "unbroken.gguf", data=data, **QUICK)
    assert file.read_bytes() == (tmp_path / "unbroken.gguf").read_bytes()


def test_verification_finds_a_fault_that_only_the_file_has(llama, file, monkeypatch):
    chunks = GgufTensor.chunks

    def with_rows_reversed(tensor, checkpoint):
        for chunk in chunks(tensor, checkpoint):
            yield chunk.flip(0) if tensor.name == "blk.1.ffn_up.weight" else chunk

    monkeypatch.setattr(GgufTensor, "chunks", with_rows_reversed)
    report = snugfit.compress(llama, file, **RTN)
    assert not report.passed and "layers.1.mlp.up_proj" in report.problems[0]


@pytest.mark.slow
def test_a_hybrid_with_experts_is_calibrated_and_each_stack_has_one_type(file, data, tmp_path, caplog):
    model_type, config = GGUF_FAMILIES["qwen3_5_moe"]
    source = make_model(tmp_path / "source", model_type, **config | {"linear_num_value_heads": 8})
    assert snugfit.compress(source, file, data=data, **QUICK).passed
    assert tensors_in(file)["blk.1.ffn_down_exps"].shape.tolist() == [64, 128, 4]
    assert types_in(file)["blk.0.ffn_gate_inp"] == "F32"
    assert "stores model.layers.0.linear_attn.out_proj in another order" in caplog.text
    with pytest.raises(snugfit.InputError, match="experts must share a type"):
        snugfit.compress(source, tmp_path / "other.gguf", ignore="*.experts.1.*", **RTN)


def test_a_vision_model_gets_its_language_model_written(file, tmp_path, caplog):
    source = make_model(tmp_path / "source", "gemma3", query_pre_attn_scalar=48, **FAMILIES["gemma3"])
    assert snugfit.compress(source, file, **RTN).passed
    assert gguf.GGUFReader(file).fields["general.architecture"].contents() == "gemma3"
    assert "only the language model" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "Q4_K_M", "format": "gptq"}, "It is a type of GGUF"),
        ({"scheme": "Q4_K_M", "engine": "vllm"}, "It is a type of GGUF"),
        ({"scheme": "Q4_K_M", "group_size": 64}, "--group-size does not apply"),
        ({"scheme": "Q4_K_M", "sparsity": "2:4"}, "--sparsity cannot go with Q4_K_M"),
        ({"scheme": "MXFP4A16"}, "gguf does not take MXFP4A16"),
        ({"kv_cache_dtype": "fp8"}, "gguf does not take"),
        ({"quantize_vision": True}, "only the language model"),
    ],
)
def test_what_gguf_cannot_hold_is_refused(llama, file, fails_before_output, options, message):
    with pytest.raises(snugfit.InputError, match=message):
        snugfit.compress(llama, file, **options)
