"""llm-compressor's recipes."""

import json

import pytest

import snugfit
from snugfit.compression.recipe_file import read_recipe
from tests.helpers.tiny import MOE_FAMILIES, QUICK, make_model, random_ids, relative_error, stock_logits, tensors_of

PLAIN = """\
first_stage:
  some_modifiers:
    GPTQModifier:
      scheme: W4A16
      ignore: [lm_head]
"""
SPARSE = PLAIN + "    SparseGPTModifier: {sparsity: 0.5, mask_structure: 2:4}\n"
SMOOTH_MLP = "mlp:\n  s_modifiers:\n    SmoothQuantModifier: {targets: [mlp]}\n"


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
        return tmp_path / "recipe.yaml"

    return save


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scheme", "sparsity"),
    [
        ("fp8-static", "fp8, one scale a tensor, static activation scales", None),
        ("moe-w4a16", "int4, groups of 128", None),
        ("sparse24-w4a16", "int4, one scale a row", "2:4"),
        ("w8a8-smoothed", "int8, one scale a row, dynamic activation scales", None),
    ],
)
def test_the_recipes_that_users_have_run(shared, tmp_path, out, data, name, scheme, sparsity):
    source = make_model(tmp_path / "source", "mixtral", **MOE_FAMILIES["mixtral"])
    report = snugfit.compress(source, out, recipe=shared / "recipes" / f"{name}.yaml", data=data, **QUICK)
    assert (report.passed, report.schemes, report.sparsity) == (True, {scheme: 32}, sparsity)
    norm = "model.layers.0.input_layernorm.weight"
    assert tensors_of(out)[norm].equal(tensors_of(source)[norm]) == ("smoothed" not in name)


@pytest.mark.parametrize(
    ("modifiers", "note"),
    [
        ("AutoRoundModifier: {scheme: W4A16, iters: 200, batch_size: 4}", "runs as snugfit's solver at --effort high"),
        ("SpinQuantModifier: {rotations: [R1, R2, R4], transform_block_size: 128}", "rotates no weights"),
        ("QuIPModifier: {rotations: [v, u], transform_type: random-hadamard, ignore: lm_head}", "rotates no weights"),
    ],
)
def test_autoround_and_rotations_run_at_high_effort_and_say_so(llama, out, data, saved, caplog, modifiers, note):
    if "scheme" not in modifiers:
        modifiers += "\n    QuantizationModifier: {scheme: W4A16}"
    recipe = saved(f"stage:\n  some_modifiers:\n    {modifiers}\n")
    report = snugfit.compress(llama, out, recipe=recipe, data=data, **QUICK)
    assert report.passed and report.schemes == {"int4, groups of 128": 14} and note in caplog.text
    assert json.loads((out / "snugfit.json").read_text())["settings"]["effort"] == "high"


def test_patterns_take_precedence_over_classes_and_ignored_layers_stay_float(llama, out, data, saved, caplog):
    recipe = saved("""
stage:
  quant_modifiers:
    AWQModifier:
      duo_scaling: true
      ignore: ["re:.*layers.0.*o_proj", lm_head]
      config_groups:
        all: {targets: [Linear], weights: {num_bits: 4, group_size: 64, symmetric: false, observer: mse}}
        down: {targets: ["re:.*down_proj$"], weights: {num_bits: 8, strategy: channel}}
""")
    report = snugfit.compress(llama, out, recipe=recipe, data=data, **QUICK)
    assert report.schemes == {"int4, groups of 64, zero points": 11, "int8, one scale a row": 2}
    assert "no need of duo_scaling, observer" in caplog.text and "AWQModifier runs as snugfit's solver" in caplog.text
    ids = random_ids(30)
    assert relative_error(snugfit.load(out, dtype="float32").logits(ids), stock_logits(out, ids)) < 1e-4


def test_a_name_comes_before_a_pattern_and_unquantized_leaves_float(llama, out, saved):
    schemes = "{W8A16: [Linear, model.layers.0.mlp.down_proj], W4A16: ['re:.*down_proj'], UNQUANTIZED: ['re:.*o_proj']}"
    recipe = saved(PLAIN.replace("GPTQ", "Quantization").replace("W4A16", schemes))
    report = snugfit.compress(llama, out, recipe=recipe, progress=False)
    assert report.schemes == {"int8, groups of 128": 11, "int4, groups of 128": 1}


def test_the_recipes_that_llm_compressor_saves_are_read(shared):
    paths = list(shared.glob("checkpoints/*/recipe.yaml"))
    assert len(paths) > 10 and all(recipe.schemes or recipe.pruned for recipe in map(read_recipe, paths))


@pytest.mark.slow
def test_a_recipe_that_needs_no_data_takes_none_unless_it_is_given(llama, out, data, saved):
    recipe = saved(PLAIN.replace("GPTQ", "Quantization").replace("W4A16", "FP8_DYNAMIC"))
    plain = snugfit.compress(llama, out, recipe=recipe, progress=False)
    solved = snugfit.compress(llama, out, recipe=recipe, data=data, overwrite=True, **QUICK)
    assert (plain.calibration_tokens, solved.calibration_tokens) == (0, 8 * 48)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (SPARSE, "utf-8-sig"),
        (SPARSE, "utf-16"),
        (f"```yaml\r\n{SPARSE}```", "utf-8"),
        (SPARSE.replace(" ", "\xa0").replace("W4A16", "\uff37\uff14A16"), "utf-8"),
        (SPARSE.replace("{sparsity", "{targets: , sparsity") + "  run_type:\n", "utf-8"),
        ("# A title\n\n" + SPARSE.replace("\n", "\r\n\r\n"), "utf-8"),
        (SPARSE.replace("scheme: W4A16", "Scheme: w4a16").replace("GPTQModifier", "gptqmodifier"), "utf-8"),
        (SPARSE.replace("[lm_head]", "lm_head").replace("2:4", '"2:4"'), "utf-8"),
    ],
)
def test_a_recipe_as_people_save_it_reads_as_the_clean_one(saved, text, encoding):
    clean = read_recipe(saved(SPARSE))
    assert clean.pruned and read_recipe(saved(text, encoding)) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "      dampning_frac: 0.1\n", "GPTQModifier.dampning_frac is an unknown key"),
        (PLAIN + "      config_groups: {g: {weights: {bits: 4}}}\n", "config_groups.g.weights.bits is an unknown key"),
        (PLAIN + "  colour: red\n", "first_stage has the unknown key colour"),
        (PLAIN + "  run_type: train\n", "runs only oneshot"),
        (SMOOTH_MLP + SMOOTH_MLP.replace("mlp", "self_attn"), "an earlier one has other targets"),
        (PLAIN + "      scheme: W8A8\n", "scheme is given twice"),
        (PLAIN + "      dampening_frac: much\n", "dampening_frac is wrong"),
        (PLAIN + "      kv_cache_scheme: {num_bits: 4}\n", "kv_cache_scheme must be"),
        (PLAIN.replace("GPTQ", "Distillation"), "DistillationModifier is not known"),
        (PLAIN.replace("W4A16", "W9"), "the scheme W9 is not known"),
        (PLAIN.replace("  some", "\tsome"), "line 2 has a tab"),
        (SPARSE.replace("2:4", "0:0"), "only sparsity 0.5 with mask_structure"),
        ("", "holds no modifier"),
        ("- GPTQModifier", "must hold keys"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_fault_in_a_recipe_is_named(llama, out, saved, fails_before_output, text, message):
    with pytest.raises(snugfit.InputError, match=message):
        snugfit.compress(llama, out, recipe=saved(text))
