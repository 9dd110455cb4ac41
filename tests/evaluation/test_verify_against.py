"""`verify --against` judges all that decides an answer: files, tensors, folded blocks and greedy answers."""

import json
import shutil

import pytest
import torch
import transformers

import snugfit
from snugfit.evaluation.verification import answers
from snugfit.evaluation.verification.configs import GENERATION_DEFAULTS
from tests.helpers.tiny import (
    EOS,
    FAMILIES,
    MOE_FAMILIES,
    QUICK,
    TEMPLATE,
    edit_json,
    edit_tensors,
    make_model,
    save_tokenizer,
)
from tests.helpers.vision import original_llava

ROUNDED = {"algorithm": "rtn", "progress": False}


def unrecorded(folder, tmp_path):
    """A copy with no checksums to give a change away."""
    copy = shutil.copytree(folder, tmp_path / "copy", dirs_exist_ok=True)
    (copy / "snugfit.json").unlink(missing_ok=True)
    return copy


@pytest.fixture
def copy(compressed, tmp_path):
    return unrecorded(compressed, tmp_path)


def problems(model, source):
    verdict = snugfit.verify(model, against=source, progress=False)
    assert verdict.passed == (not verdict.problems)
    return "\n".join(verdict.problems)


def edit_tokenizer(folder, edit):
    described = json.loads((folder / "tokenizer.json").read_text())
    edit(described)
    (folder / "tokenizer.json").write_text(json.dumps(described))


def swap_rare_tokens(described):
    vocabulary = described["model"]["vocab"]
    vocabulary.update({"~": vocabulary["^"], "^": vocabulary["~"]})


def edit_config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def edit_generation(**changes):
    return lambda folder: edit_json(folder / "generation_config.json", **changes)


def add_token(token, special=False):
    def add(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens([token], special_tokens=special)
        tokenizer.save_pretrained(folder)

    return add


def write_template(text):
    return lambda folder: (folder / "chat_template.jinja").write_text(text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (edit_config(rope_parameters={"rope_type": "default", "rope_theta": 10001.0}), "rope_theta is 10001.0"),
        (edit_config(rms_norm_eps=2e-6), "rms_norm_eps is 2e-06"),
        (edit_config(max_position_embeddings=512), "max_position_embeddings is 512"),
        (edit_config(eos_token_id=100), "end tokens (eos_token_id) are [2, 100]"),
        (edit_generation(eos_token_id=None), "end tokens (eos_token_id) are [], and in the source [2]"),
        (edit_generation(repetition_penalty=5.0), "repetition_penalty is 5.0"),
        (edit_generation(max_length=1), "max_length is 1, and in the source 20"),
        (add_token("please"), "gets other ids: 'please'"),
        (add_token("please", special=True), "gets other ids: 'please'"),
        (add_token("~"), "gets other ids: '~'"),
        (write_template(TEMPLATE.replace("[assistant]", "[bot]")), "another prompt than the source's for a question"),
        (write_template(TEMPLATE + "{{ tools | tojson if tools }}"), "another prompt than the source's for tools"),
        (lambda folder: (folder / "chat_template.jinja").unlink(), "chat template is missing"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer is missing"),
        (lambda folder: save_tokenizer(folder, adds_bos=False), "tokenizer gives other ids"),
        (lambda folder: edit_tokenizer(folder, swap_rare_tokens), "tokenizer gives 2 tokens other ids"),
        (lambda folder: edit_tokenizer(folder, lambda t: t.update(normalizer={"type": "NFKC"})), "other ids"),
        (lambda folder: edit_tokenizer(folder, lambda t: t.update(decoder=None)), "decodes it differently"),
    ],
)
def test_a_changed_file_fails_and_is_named(copy, llama, spoil, named):
    spoil(copy)
    assert named in problems(copy, llama)


def test_what_other_quantizers_change_and_no_answer_depends_on_passes(copy, llama):
    config = json.loads((copy / "config.json").read_text())
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    config |= {"use_cache": False, "pad_token_id": 3, "unsloth_version": "1", "_name_or_path": "x", "eos_token_id": [2]}
    (copy / "config.json").write_text(json.dumps(config))
    edit_generation(do_sample=True, transformers_version="4.0")(copy)
    write_template("{# a comment #}" + TEMPLATE)(copy)
    verdict = snugfit.verify(copy, against=llama, progress=False)
    assert verdict.passed and len(verdict.warnings) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "added",
    [
        {"is_causal": False},
        {"is_causal": None},
        {"sliding_window": 4},
        {"attention_chunk_size": 4},
        {"kv_sharing_modes": ["store", "reuse"]},
    ],
)
def test_a_key_that_any_model_reads_fails_on_either_side(llama, tmp_path, added):
    copy = unrecorded(llama, tmp_path)
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | added))
    (key,) = added
    assert f"config.json: {key} is" in problems(copy, llama)
    if key == "is_causal":  # such an original is an encoder, and can be no reference
        with pytest.raises(snugfit.InputError, match="encoder"):
            problems(llama, copy)
    else:
        assert f"config.json: {key} is" in problems(llama, copy)


def test_a_changed_config_that_cannot_be_run_still_gets_a_verdict(copy, llama, cli):
    edit_config(is_causal=False)(copy)
    result = cli("verify", copy, "--against", llama)
    assert result.status == 1
    assert "config.json: is_causal is False" in result.out
    assert "Nothing was measured" in result.out


def test_neutral_values_pass_and_an_unread_key_or_a_pad_token_warns(copy, llama):
    edit_config(is_causal=True, layer_types=["full_attention"] * 2, partial_rotary_factor=1.0, made_by="me")(copy)
    edit_generation(**GENERATION_DEFAULTS, suppress_tokens=[])(copy)
    add_token("<|new_pad|>", special=True)(copy)
    verdict = snugfit.verify(copy, against=llama, progress=False)
    assert verdict.problems == []
    unread, pad = verdict.warnings
    assert unread.endswith("has made_by.") and "<|new_pad|>" in pad


def test_an_added_word_past_the_embedding_fails(copy, llama):
    tokenizer = transformers.AutoTokenizer.from_pretrained(copy)
    spare = transformers.AutoConfig.from_pretrained(llama).vocab_size - len(tokenizer)
    tokenizer.add_tokens([f"<|spare{index}|>" for index in range(spare)], special_tokens=True)
    tokenizer.save_pretrained(copy)
    add_token("please")(copy)
    assert "gets other ids: 'please'" in problems(copy, llama)


def test_of_dropped_generation_settings_only_sampling_passes(llama, tmp_path):
    source = unrecorded(llama, tmp_path)
    edit_generation(do_sample=True, temperature=0.6, min_p=0.1, suppress_tokens=[5], max_length=99)(source)
    verdict = snugfit.verify(llama, against=source, progress=False)
    assert [problem.split()[1] for problem in verdict.problems] == ["max_length", "suppress_tokens"]
    assert [warning.split()[1] for warning in verdict.warnings] == ["do_sample", "min_p", "temperature"]


def test_a_longer_max_length_is_only_noted(llama, tmp_path):
    copy = unrecorded(llama, tmp_path)
    edit_generation(max_length=4096)(copy)
    verdict = snugfit.verify(copy, against=llama, progress=False)
    assert verdict.passed
    assert [warning.split()[1] for warning in verdict.warnings] == ["max_length"]


def test_the_generation_defaults_are_those_of_transformers():
    theirs = transformers.GenerationConfig._get_default_generation_params()
    differing = {key for key, value in theirs.items() if GENERATION_DEFAULTS.get(key) != value}
    assert differing == {"use_cache", "output_scores"}  # which are never compared


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name", "spoil"),
    [
        ("llama", "model.embed_tokens.weight", lambda t: t[250].zero_()),
        ("qwen3", "lm_head.weight", lambda t: t[EOS].neg_()),
        ("qwen3", "model.norm.weight", lambda t: t.mul_(1.1)),
        ("qwen3", "model.layers.1.input_layernorm.weight", lambda t: t.mul_(1.3)),
        ("qwen3", "model.layers.0.self_attn.k_norm.weight", lambda t: t.mul_(1.2)),
        ("llama", "model.layers.1.self_attn.v_proj.bias", lambda t: t.zero_()),
        ("gemma2", "model.layers.1.post_feedforward_layernorm.weight", lambda t: t.add_(0.1)),
        ("qwen3_moe", "model.layers.1.mlp.gate.weight", lambda t: t[3].mul_(0.5)),
        ("deepseek_v3", "model.layers.1.mlp.gate.e_score_correction_bias", lambda t: t[0].add_(0.01)),
        ("gemma3", "multi_modal_projector.mm_input_projection_weight", lambda t: t.mul_(2)),
    ],
)
def test_a_float_tensor_that_the_text_hardly_shows_is_named(tmp_path, out, family, name, spoil):
    source = make_model(tmp_path / "source", family, **(FAMILIES | MOE_FAMILIES)[family])
    assert snugfit.compress(source, out, group_size=32, **ROUNDED).passed
    copy = unrecorded(out, tmp_path)
    edit_tensors(copy, lambda tensors: spoil(tensors[name]))
    assert f"{name} differs from the source's" in problems(copy, source)


def test_an_ignored_layer_and_a_quantized_embedding_are_judged(llama, tmp_path, out):
    assert snugfit.compress(llama, out, ignore="down_proj", quantize_embedding=True, **ROUNDED).passed
    copy = unrecorded(out, tmp_path)
    edit_tensors(copy, lambda tensors: tensors["model.layers.0.mlp.down_proj.weight"].mul_(1.1))
    edit_tensors(copy, lambda tensors: tensors["model.embed_tokens.weight_scale"][250].zero_())
    named = [problem.split()[0] for problem in problems(copy, llama).splitlines()]
    assert named == ["model.layers.0.mlp.down_proj.weight", "model.embed_tokens.weight"]


def test_a_float_vision_encoder_and_the_image_settings_are_judged(tmp_path, out):
    source = tmp_path / "source"
    snugfit.convert(original_llava(tmp_path / "original"), source, format="bf16", allow_lossy=True, progress=False)
    assert snugfit.compress(source, out, **ROUNDED).passed
    copy = unrecorded(out, tmp_path)
    edit_tensors(copy, lambda tensors: next(t for name, t in tensors.items() if "fc1.weight" in name).mul_(2))
    edit_json(copy / "preprocessor_config.json", image_mean=[0.0, 0.0, 0.0])
    found = problems(copy, source)
    assert "fc1.weight differs" in found and "image_mean is [0.0, 0.0, 0.0]" in found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("phi3", ["self_attn.o_proj", "mlp.down_proj"]),
        ("deepseek_v3", ["self_attn.o_proj", "mlp.experts.2.down_proj"]),
        ("gpt_neox", ["attention.dense"]),
    ],
)
def test_a_folded_block_is_judged_at_few_bits(tmp_path, out, data, family, layers):
    source = make_model(tmp_path / "source", family, **(FAMILIES | MOE_FAMILIES).get(family, {}))
    report = snugfit.compress(source, out, scheme="W2A16", group_size=32, smoothing=0.5, data=data, **QUICK)
    assert report.passed
    copy = unrecorded(out, tmp_path)
    scales = tuple(f"layers.1.{layer}.weight_scale" for layer in layers)

    def triple_scales(tensors):
        for name, values in tensors.items():
            if name.endswith(scales):
                values.mul_(3)

    edit_tensors(copy, triple_scales)
    named = [line.split()[0] for line in problems(copy, source).splitlines() if "is off by" in line]
    assert [name.partition("layers.1.")[2] for name in named] == layers


@pytest.mark.parametrize("folds_router", [True, False])
def test_scales_folded_into_experts_must_reach_their_router(tmp_path, folds_router):
    def fold(tensors):
        scales = torch.tensor([0.25, 4.0] * 64)
        tensors["model.layers.1.post_attention_layernorm.weight"].div_(scales)
        readers = ("gate_proj.weight", "up_proj.weight")
        if folds_router:
            readers += ("gate.weight",)
        for name, values in tensors.items():
            if name.startswith("model.layers.1.mlp") and name.endswith(readers):
                values.mul_(scales)

    source = make_model(tmp_path / "source", "qwen3_moe", **MOE_FAMILIES["qwen3_moe"])
    copy = unrecorded(source, tmp_path)
    edit_tensors(copy, fold)
    found = problems(copy, source)
    if folds_router:
        assert found == ""
    else:
        assert found.startswith("model.layers.1.mlp.gate is off by")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2-ct-fp8-static", "mixtral-awq-sharded", "qwen2-awq", "llava-gptq-4bit"])
def test_other_tools_sound_checkpoints_pass(shared, name):
    folder = shared / "checkpoints"
    assert problems(folder / name, folder / f"{name.partition('-')[0]}-bf16") == ""


@pytest.fixture(scope="module")
def confident(tmp_path_factory):
    """Its logits are far apart, as a trained model's are, so rounding costs it as much."""
    folder = make_model(tmp_path_factory.mktemp("confident"))
    edit_tensors(folder, lambda tensors: tensors["lm_head.weight"].mul_(10))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"scheme": "W2A16"}, "Try --scheme W3A16, and without --algorithm rtn."),
        ({"sparsity": "2:4"}, "Try --scheme W4A16 without --sparsity."),
    ],
)
def test_a_sound_file_above_the_ceiling_is_too_lossy(confident, out, options, advice):
    report = snugfit.compress(confident, out, **options, **ROUNDED)
    assert report.kl > 0.75
    (problem,) = report.problems
    assert not report.passed and "too lossy" in problem and problem.endswith(advice)
    # As a release without the ceiling left it.
    record = json.loads((out / "snugfit.json").read_text())
    edit_json(out / "snugfit.json", report=record["report"] | {"passed": True, "problems": []})
    (recorded,) = snugfit.verify(out, progress=False).problems
    assert problem.removesuffix(advice) in recorded


@pytest.mark.slow
def test_a_failed_model_is_refused_by_run_and_serve_and_taken_by_eval(confident, out, tmp_path, cli):
    assert cli("compress", confident, out, "--scheme", "W2A16", "--algorithm", "rtn").status == 1
    for command in (["run", out, "Hi"], ["serve", out, "--port", 0]):
        refused = cli(*command)
        assert refused.status == 2 and "too lossy" in refused.err and "--allow-failed" in refused.err
    for command in (["run", out, "Hi", "--max-tokens", 2, "--allow-failed"], ["eval", out]):
        taken = cli(*command)
        assert taken.status == 0 and "failed its verification" in taken.err
    again = snugfit.compress(out, tmp_path / "again", scheme="W8A16", **ROUNDED)
    assert again.problems[0].startswith("The source itself failed")


def make_talker(folder, end_logit, repeat_logit):
    """It says "abc" to any prompt. Then it ends or repeats itself, by whichever logit is larger."""
    make_model(folder, dtype=torch.float32)
    a, b, c = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(list("abc"))

    def rewire(tensors):
        for name, values in tensors.items():
            values.fill_(1 if "norm" in name else 0)
        embedding = tensors["model.embed_tokens.weight"]
        head = tensors["lm_head.weight"]
        embedding[:, 0] = 1
        for step, token in enumerate([a, b, c]):
            embedding[token, 0] = 0
            embedding[token, step + 1] = 1
            head[token, step] = 1
        head[EOS, 3] = end_logit
        head[a, 3] = repeat_logit

    edit_tensors(folder, rewire)
    return folder


@pytest.mark.slow
def test_greedy_answers_that_loop_fail_though_the_kl_is_small(tmp_path, monkeypatch):
    monkeypatch.setattr("snugfit.evaluation.verification.verdict.RANDOM_LOSS_LIMIT", 100)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    stops = make_talker(tmp_path / "stops", end_logit=1.0, repeat_logit=0.99)
    loops = make_talker(tmp_path / "loops", end_logit=0.99, repeat_logit=1.0)
    verdict = snugfit.verify(loops, against=stops, progress=False)
    (problem,) = verdict.problems
    assert verdict.kl < 0.001 and "of 8 greedy answers, 8 loop" in problem
    assert verdict.answers[0]["text"] == ("abc" * 60)[: answers.MAX_TOKENS]
    assert snugfit.verify(loops, against=loops, progress=False).passed  # the source does no better
    sound = snugfit.verify(stops, against=loops, progress=False)
    assert sound.passed and [answer["text"] for answer in sound.answers] == ["abc"] * 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "context", "asked", "warning"),
    [
        ("{{ raise_exception('No.') if messages[0].role != 'system' }}" + TEMPLATE, 256, 8, "follow a system turn"),
        ("{% for %}", 256, 8, "follow plain text"),
        ("{{ bos_token }}", 256, 8, "follow plain text"),
        (TEMPLATE, 64, 7, "1 of 8 questions"),
        ("x" * 300 + TEMPLATE, 256, 0, "No greedy answers were compared: the prompts fill the context of 256"),
    ],
    ids=["system first", "invalid", "no question", "small context", "long template"],
)
def test_questions_that_cannot_be_asked_as_a_chat_warn(tmp_path, out, monkeypatch, template, context, asked, warning):
    monkeypatch.setattr("snugfit.evaluation.verification.verdict.RANDOM_LOSS_LIMIT", 100)
    monkeypatch.setattr(answers, "MAX_TOKENS", 24)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = make_model(tmp_path / "source", max_position_embeddings=context)
    write_template(template)(source)
    report = snugfit.compress(source, out, scheme="W8A16", **ROUNDED)
    assert report.passed and len(report.answers) == asked
    assert sum(warning in line for line in report.warnings) == 1


def test_an_answer_without_an_end_is_worse_only_than_a_short_one():
    def answer(tokens, ends):
        return answers.GreedyAnswer("", "", tokens, ends, loops=False)

    endless = answer(answers.MAX_TOKENS, ends=False)
    sources = [answer(10, ends=True), answer(answers.MAX_TOKENS - 1, ends=True), endless]
    assert [endless.is_worse_than(source) for source in sources] == [True, False, False]
    assert not answer(30, ends=False).is_worse_than(sources[0])  # the context cut it
    assert answers.is_loop([*range(40), *[7, 8, 9] * 40]) and not answers.is_loop([*range(100), *range(40)])
