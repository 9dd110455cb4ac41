"""The model card, read by huggingface_hub, and the report, in Chromium."""

import shlex
import shutil

import pytest
from huggingface_hub import ModelCard
from playwright.sync_api import expect

import snugfit
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.compression.documents.origin import Origin, inherited_metadata
from snugfit.compression.documents.summary import Summary
from tests.helpers.browser import PHONE, overflowing
from tests.helpers.tiny import MOE_FAMILIES, QUICK, make_model

SOURCE_CARD = "---\nlicense: apache-2.0\nlanguage:\n- no\nmodel-index: [{name: x}]\n---\n# The original\n"
MARKUP = "<img src=x onerror=alert(1)>`|"


@pytest.mark.slow
def test_the_card_has_the_licence_the_loss_and_a_command_that_repeats_the_bytes(source, out, data, cli, monkeypatch):
    (source / "README.md").write_text(SOURCE_CARD)
    options = {"scheme": "W4A16_ASYM", "ignore": ["re:.*0.mlp.*", "o_proj"], "engine": "vllm", "seed": 3}
    report = snugfit.compress(source, out, data=data, max_memory=20, **options, **QUICK)
    card = ModelCard.load(out / "README.md")
    assert card.data.to_dict() == {
        "license": "apache-2.0",
        "language": ["no"],
        "tags": ["snugfit", "compressed-tensors"],
    }
    assert f"{report.kl:.4f}" in card.text and "`vllm serve MODEL`" in card.text and "It reads only GGUF" in card.text
    assert (out / "SOURCE_README.md").read_text() == SOURCE_CARD
    assert all(str(out.parent.parent) not in (out / name).read_text() for name in ("README.md", "snugfit-report.html"))

    monkeypatch.chdir(out.parent)
    shutil.copy(data, out.parent)
    command = card.text.split("```sh\nsnugfit")[1].split("```")[0]
    assert cli(*shlex.split(command)).status == 0
    for name in ("model.safetensors", "README.md", "snugfit-report.html"):
        assert (out.parent / "OUT" / name).read_bytes() == (out / name).read_bytes()

    again = out.parent / "again"
    converted = out.parent / "awq"
    snugfit.compress(out, again, algorithm="rtn", progress=False)
    assert ModelCard.load(again / "README.md").data.license == "apache-2.0"
    assert "Leaving out snugfit's card" in cli("convert", out, converted, "--format", "awq").err
    assert not (converted / "snugfit-report.html").exists()
    assert (again / "SOURCE_README.md").read_text() == (converted / "README.md").read_text() == SOURCE_CARD


def test_a_recipe_is_shown_in_the_card_in_any_encoding_that_yaml_reads(llama, out, tmp_path):
    recipe = "a_stage:\n  a_modifiers:\n    QuantizationModifier: {scheme: W8A16}  # ``` é"
    (tmp_path / "recipe.yaml").write_text(recipe, "utf-16")
    snugfit.compress(llama, out, recipe=tmp_path / "recipe.yaml", progress=False)
    assert f"``````yaml\n{recipe}\n``````" in (out / "README.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("text", "licence"),
    [
        ("\ufeff\r\n--- \r\nLicense: mit\r\n\r\n---\r\n", "mit"),
        ("---\nlicense: [unclosed\n---", None),
        ("---\nlicense: [[a], {b: c}]\n---", None),
        ("# No metadata\n---\nlicense: mit\n---", None),
    ],
)
def test_a_licence_is_read_from_a_card_however_it_was_saved(tmp_path, text, licence):
    (tmp_path / "README.md").write_bytes(text.encode())
    assert inherited_metadata(tmp_path / "README.md").get("license") == licence


def test_a_source_in_the_hub_cache_is_named_with_its_revision(llama, tmp_path):
    commit = "1f" * 20
    folder = shutil.copytree(llama, tmp_path / "models--owner--a--b/snapshots" / commit)
    origin = Origin.of(folder, Checkpoint(folder), {"data": "org/set:en"})
    assert origin.command == f"snugfit compress owner/a--b OUT --revision {commit} --data org/set:en"


@pytest.mark.browser
def test_the_report_draws_each_figure_fetches_nothing_and_shows_names_as_text(page, tmp_path, out):
    source = make_model(tmp_path / MARKUP, "mixtral", **MOE_FAMILIES["mixtral"])
    report = snugfit.compress(source, out, ignore="layers.1.self_attn", **QUICK)
    url = (out / "snugfit-report.html").as_uri()
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(url)

    def cells(title):
        return page.get_by_role("img", name=title).locator("title").all_text_contents()

    assert page.locator("h1").inner_text().startswith(MARKUP) and not page.locator("img").count() and requested == [url]
    assert cells("Error by block") == [f"block {n}: {error:.1%}" for n, error in enumerate(report.block_errors)]
    error = report.layer_errors["model.layers.0.self_attn.q_proj"]
    assert f"block 0, self_attn.q_proj: {error:.1%}" in cells("Error by layer")
    assert {"block 0, self_attn.q_proj: 4.13", "block 1, self_attn.q_proj: 16.00"} < set(cells("Bits by layer"))
    assert sum(int(cell.split()[-1]) for cell in cells("Tokens by expert")) == 2 * 2 * report.calibration_tokens
    source_bar, result_bar = page.locator(".bar").all()
    ratio = result_bar.bounding_box()["width"] / source_bar.bounding_box()["width"]
    assert ratio == pytest.approx(report.bytes / report.source_bytes, abs=0.01)
    assert "<img" not in ModelCard.load(out / "README.md").text.split("```")[0].replace("`<img", "")


@pytest.mark.browser
@pytest.mark.parametrize(
    ("options", "kl_limit"),
    [({"scheme": "W8A16", "algorithm": "rtn"}, 0.03), ({"scheme": "W8A16", "sparsity": "2:4"}, 0.75)],
)
def test_a_phone_shows_the_verdict_the_saving_and_the_worst_layer_first(page, llama, out, options, kl_limit):
    report = snugfit.compress(llama, out, **options, **QUICK)
    page.set_viewport_size(PHONE)
    page.goto((out / "snugfit-report.html").as_uri())
    errors = report.layer_errors
    first_screen = [
        "Passed",
        f"{1 - report.bytes / report.source_bytes:.0%} smaller",
        f"{report.bytes / 2**20:.1f} MiB, from {report.source_bytes / 2**20:.1f} MiB",
        max(errors, key=errors.get),
        f"its output is {max(errors.values()):.1%}",
        f"{report.kl:.4f}, with a limit of {kl_limit}",
        "0 is identical",
    ]
    for text in first_screen:
        expect(page.get_by_text(text)).to_be_in_viewport(ratio=1)
    assert not overflowing(page)


def test_a_layer_that_gives_nan_is_the_worst(llama):
    report = {"layer_errors": {"a": 0.9, "b": None, "c": 0.1}, "sparsity": None, "bytes": 3, "source_bytes": 2}
    summary = Summary.of(report, MetaModel(Checkpoint(llama)))
    assert (summary.worst_layer, summary.saving) == ("b", -0.5)


def test_no_control_character_of_a_name_reaches_the_card_or_the_report(llama, data, out, tmp_path):
    controls = "\x07\x1b\r\n\t\x7f\x85\x9b\u061c\u200f\u2028\u2029\u202e\u2066"
    source = shutil.copytree(llama, tmp_path / f"a{controls}b")
    (source / "README.md").write_text('---\nlicense: "mit\\e"\nlanguage: ["en\\u202e"]\n---\n')
    recipe = tmp_path / f"r{controls}.yaml"
    recipe.write_bytes("a_stage:\r\n  a_modifiers:\r\n    GPTQModifier: {scheme: W8A16}  # \u202e".encode())
    snugfit.compress(source, out, recipe=recipe, data=shutil.copy(data, tmp_path / f"d{controls}.jsonl"), **QUICK)
    marks = "\ufffd" * len(controls)
    for name in ("README.md", "snugfit-report.html"):
        text = (out / name).read_bytes().decode()
        assert set(text) & set(controls) == {"\n"} and "a_stage:\n  a_modifiers:\n" in text
        assert all(whole in text for whole in (f"a{marks}b", f"r{marks}.yaml", f"d{marks}.jsonl"))
    metadata = ModelCard.load(out / "README.md").data
    assert (metadata.license, metadata.language) == ("mit\ufffd", ["en\ufffd"])
