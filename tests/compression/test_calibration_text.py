"""From records to the tokens that are calibrated on."""

import itertools

import pytest
import torch

import snugfit
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.compression.calibration.data_parallel import DataParallelGroup
from snugfit.compression.calibration_data import CalibrationSize, TextGenerator, generate_windows, read_windows
from snugfit.model.tokenizer import Tokenizer
from snugfit.utils.progress import silent
from tests.helpers.tiny import BOS, TEMPLATE, save_tokenizer, tensors_of, write_jsonl

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def meta_model(llama):
    return MetaModel(Checkpoint(llama))


def texts(path, *samples):
    return write_jsonl(path, [{"text": sample} for sample in samples])


def numbered(first, count):
    return "".join(f"{number:05}" for number in range(first, first + count))


@pytest.mark.slow
def test_the_order_of_samples_does_not_matter_and_none_is_padded(llama, tmp_path):
    samples = ["a" * 6, "the quick brown fox jumps over the dog.", "x y z 123456"]  # 7, 40 and 13 tokens
    results = []
    for name, ordered in (("first", samples), ("second", samples[::-1])):
        report = snugfit.compress(llama, tmp_path / name, data=texts(tmp_path / "d.jsonl", *ordered), progress=False)
        assert report.calibration_tokens == 60
        results.append(tensors_of(tmp_path / name))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_long_samples_are_split_into_full_windows_and_verification_gets_others(meta_model, tmp_path):
    data = texts(tmp_path / "d.jsonl", numbered(0, 101), numbered(500, 101))
    chosen, held_out = read_windows(meta_model, data, None, CalibrationSize(10, 21, True), seed=0)
    assert [len(window) for window in chosen] == [21] * 10
    assert all(window[0] == BOS and window.count(BOS) == 1 for window in chosen)
    assert len({tuple(window) for window in chosen + held_out}) == len(chosen + held_out) == 52
    assert read_windows(meta_model, data, None, CalibrationSize(10, 21, True), seed=1)[0] != chosen


def test_a_repeated_sample_is_not_held_out(meta_model, tmp_path):
    data = texts(tmp_path / "d.jsonl", *["same"] * 9)
    _, held_out = read_windows(meta_model, data, None, CalibrationSize(3, 16, True), seed=0)
    assert held_out == []


def test_short_samples_are_made_up_for_unless_their_number_is_given(meta_model, tmp_path):
    data = texts(tmp_path / "d.jsonl", *(numbered(index, 3) for index in range(100)))
    assert len(read_windows(meta_model, data, None, CalibrationSize(4, 64, True), seed=0)[0]) == 4
    assert len(read_windows(meta_model, data, None, CalibrationSize(4, 64, False), seed=0)[0]) == 16


@pytest.mark.parametrize("content", ["", "\n\n", '{"text": ""}\n'])
def test_no_data_is_an_error(llama, out, tmp_path, fails_before_output, content):
    (tmp_path / "empty.jsonl").write_text(content)
    with pytest.raises(snugfit.InputError, match=r"empty\.jsonl"):
        snugfit.compress(llama, out, data=tmp_path / "empty.jsonl")


def test_chats_go_through_the_template(meta_model, tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", [{"question": "Hi", "answer": "Hello"}])
    [window], _ = read_windows(meta_model, data, None, CalibrationSize(1, 64, True), seed=0)
    assert Tokenizer(meta_model).backend.decode(window) == "<s>[user]Hi</s>[assistant]Hello</s>"


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.replace("{{ bos_token }}", ""), None])
def test_every_path_has_exactly_one_start_token(source, template):
    save_tokenizer(source, template)
    tokenizer = Tokenizer(MetaModel(Checkpoint(source)))
    records = map(tokenizer.encode_record, ["text", "<s>text", CHAT])
    for ids in itertools.chain(records, [tokenizer.encode(tokenizer.render(CHAT[:1], add_generation_prompt=True))]):
        assert ids[0] == BOS and ids.count(BOS) == 1


def test_a_model_that_takes_no_start_token_gets_none(source):
    save_tokenizer(source, adds_bos=False)
    assert BOS not in Tokenizer(MetaModel(Checkpoint(source))).encode("text")


def test_a_strict_template_gets_the_system_turn_folded_in_and_other_chats_skipped(source, caplog):
    user_first = "{% if messages[0].role != 'user' %}{{ raise_exception('user first') }}{% endif %}"
    save_tokenizer(source, user_first + TEMPLATE)
    tokenizer = Tokenizer(MetaModel(Checkpoint(source)))
    folded = tokenizer.encode_record([{"role": "system", "content": "Be kind"}, *CHAT])
    assert tokenizer.decode(folded) == "[user]Be kind\n\nHi[assistant]Hello" and "no system turn" in caplog.text
    assert tokenizer.encode_record(CHAT[::-1]) == [] and "Such chats are skipped" in caplog.text
    with pytest.raises(snugfit.InputError, match="turns assistant, user: user first"):
        tokenizer.encode(tokenizer.render(CHAT[::-1], add_generation_prompt=True))


def test_the_model_writes_half_chat_and_half_free_text(meta_model):
    windows = generate_windows(
        meta_model,
        size=CalibrationSize(samples=6, seq_len=40, samples_are_stated=True),
        examples=[],
        seed=0,
        ranks=DataParallelGroup(CPU),
        generator=TextGenerator(bits=8, batch_size=4),
        update=silent,
    )
    assert [len(window) for window in windows] == [40] * 6
    assert len(set(map(tuple, windows))) == 6
    assert sum(Tokenizer(meta_model).decode(window).startswith("[user]") for window in windows) == 3
