"""A checkpoint's multi-token prediction layer as the draft, judged by transformers' own MtpModel."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import DynamicCache
from transformers.modeling_layers import MtpModel

import snugfit
from snugfit.engine.sequence import Sequence
from tests.helpers.gpus import on_gpu
from tests.helpers.layer_kinds import LAYER_KINDS
from tests.helpers.tiny import MOE_FAMILIES, edit_json, edit_tensors, make_model, random_ids, stock, tensors_of

pytestmark = pytest.mark.slow
PROMPTS = ["one two three, " * 5, "x", "some other words " * 3]
GLM = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 32}


def around_block(names):
    embedding_norm, hidden_norm, projection, final_norm = names
    tensors = {name: 1 + torch.randn(128) / 5 for name in (embedding_norm, hidden_norm, final_norm)}
    tensors[projection] = torch.randn(128, 256) / 16
    return {f"{name}.weight": tensor.bfloat16() for name, tensor in tensors.items()}


def with_last_block_as_mtp(folder, model_type, config):
    """As DeepSeek and GLM store it."""
    make_model(folder, model_type, **config, num_hidden_layers=3)
    stored = json.loads((folder / "config.json").read_text())
    by_block = {key: value[:2] for key, value in stored.items() if key.endswith("layer_types") and value}
    edit_json(folder / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1, **by_block)
    names = [f"model.layers.2.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
    edit_tensors(folder, lambda tensors: tensors.update(around_block(names)))
    return folder


def with_mtp_module(folder):
    """As Qwen3.5 stores it, beside blocks with state."""
    model_type, config = LAYER_KINDS["gated delta net"]
    make_model(folder, model_type, **config)

    def add_layer(tensors):
        for name in [name for name in tensors if ".layers.1." in name]:
            tensors["mtp.layers.0." + name.partition(".layers.1.")[2]] = tensors[name].flip(0)
        tensors.update(around_block(["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]))

    edit_tensors(folder, add_layer)
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("mtp")
    return {
        "deepseek": with_last_block_as_mtp(root / "deepseek", "deepseek_v3", MOE_FAMILIES["deepseek_v3"]),
        "glm": with_last_block_as_mtp(root / "glm", "glm4_moe", GLM),
        "qwen": with_mtp_module(root / "qwen"),
    }


def answers_of(model, **options):
    return [answer.token_ids for answer in model.generate(PROMPTS, max_tokens=40, ignore_eos=True, **options)]


def drafts_of(model, prompt, max_tokens):
    """The answer, and the draft tokens that followed each length of the sequence."""
    engine = model._engine
    propose = engine.proposer.mtp.propose
    sequence = Sequence(list(prompt), max_tokens)
    drafts = {}

    def record(counts):
        proposals = propose(counts)
        drafts.update({len(sequence.tokens): tokens for tokens in proposals.values()})
        return proposals

    with (
        mock.patch.object(engine.proposer.mtp, "propose", record),
        mock.patch("snugfit.engine.speculative._SURE_MATCH", 1),
    ):
        engine.complete([sequence])
    return sequence, drafts


@torch.no_grad()
def stock_drafts(main, layer, tokens):
    """Two draft tokens. For the second, the layer takes its own hidden state."""
    ids = torch.tensor([tokens])
    hidden = main.model(ids[:, :-1]).last_hidden_state
    drafts = []
    for _ in range(2):
        positions = torch.arange(1, ids.shape[1])[None]
        output = layer.forward_layer(0, hidden, positions, DynamicCache(), input_ids=ids[:, 1:])
        token = main.lm_head(output[:, -1:]).argmax(-1)
        drafts.append(token.item())
        ids = torch.cat([ids, token], 1)
        hidden = torch.cat([hidden, output[:, -1:]], 1)
    return drafts


@pytest.mark.parametrize("name", ["deepseek", "glm"])
def test_draft_tokens_are_those_of_transformers_through_chunks_and_a_cached_prefix(folders, name):
    main = stock(folders[name])
    main._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]  # it knows only the real models' numbers
    layer = MtpModel.from_pretrained(main)
    model = snugfit.load(folders[name], dtype="float32", device="cpu", speculate=2, max_num_batched_tokens=16)
    prompt = random_ids(45)[0].tolist()
    for num_cached_tokens in (0, 32):
        sequence, drafts = drafts_of(model, prompt, max_tokens=9)
        assert sequence.num_cached_tokens == num_cached_tokens
        assert len(drafts) >= 3
        for length, tokens in drafts.items():
            assert tokens == stock_drafts(main, layer, sequence.tokens[:length])[: len(tokens)]


@pytest.mark.parametrize("name", ["deepseek", "qwen"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "seed": 1}])
def test_right_and_wrong_draft_tokens_change_no_token(folders, name, sampling):
    """A random layer is hardly ever right, so the first 0 to 3 draft tokens are replaced by the right ones."""
    options = {"load_in_8bit": True, "device": "cpu", "max_num_seqs": 12}
    expected = answers_of(snugfit.load(folders[name], speculate=0, **options), **sampling)
    model = snugfit.load(folders[name], speculate=3, **options)
    mtp = model._engine.proposer.mtp
    propose = mtp.propose

    def often_right(counts):
        proposals = propose(counts)
        for sequence, tokens in proposals.items():
            done = len(sequence.answer)
            answer = next(answer for answer in expected if answer[:done] == sequence.answer)
            count = min(len(tokens), done % 4)
            tokens[:count] = answer[done : done + count]
        return proposals

    with mock.patch.object(mtp, "propose", often_right), mock.patch.object(mtp, "follow", wraps=mtp.follow) as steps:
        assert answers_of(model, **sampling) == expected
    assert steps.call_count < 30


@pytest.mark.parametrize("name", ["deepseek", "qwen"])
def test_compress_keeps_the_layer_and_the_result_drafts_until_that_does_not_pay(folders, name, tmp_path):
    snugfit.compress(folders[name], tmp_path / "out", scheme="W8A16", algorithm="rtn", progress=False)
    kept = tensors_of(tmp_path / "out")
    for key, tensor in load_file(folders[name] / "model.safetensors").items():
        if key.startswith(("mtp.", "model.layers.2.")):
            assert torch.equal(kept[key], tensor)

    model = snugfit.load(tmp_path / "out", device="cpu")
    mtp = model._engine.proposer.mtp
    assert mtp.layer.model.head is model._engine.runner.model.head
    assert model.plan.slow_paths == []
    assert mtp.best_count(token_cost=0.1) > 0
    mtp._step_share = 0.1  # as in a model of many blocks
    assert answers_of(model) == answers_of(snugfit.load(tmp_path / "out", device="cpu", speculate=0))
    model.generate("x", max_tokens=60, ignore_eos=True, temperature=1.0, seed=0)
    assert mtp.best_count(model._engine.proposer.token_cost) == 0


def test_the_plan_counts_the_layer_and_leaves_it_out_before_it_shortens_the_context(folders):
    def plan(**options):
        return snugfit.plan(folders["glm"], load_in_8bit=True, device="cpu", **options)

    plain = plan(speculate=0).devices[0]
    drafting = plan().devices[0]
    assert drafting["cache_bytes"] == 1.5 * plain["cache_bytes"]
    assert 0 < drafting["weights_bytes"] - plain["weights_bytes"] < plain["weights_bytes"] / 2
    tight = plan(cpu_memory=f"{plain['total_bytes'] + 1000}B")
    assert tight.max_model_len == 1024
    assert "prediction layer is not used: no memory is left" in tight.slow_paths[0]


def test_a_layer_that_lacks_a_tensor_is_reported_and_the_model_runs(tmp_path):
    folder = with_mtp_module(tmp_path)
    edit_tensors(folder, lambda tensors: tensors.pop("mtp.fc.weight"))
    model = snugfit.load(folder, load_in_8bit=True, device="cpu")
    assert "prediction layer is not used" in model.plan.slow_paths[0]
    assert "projection.weight is missing" in model.plan.slow_paths[0]
    assert len(answers_of(model)) == 3


@pytest.mark.parametrize("ranks", [{"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}])
def test_several_ranks_draft_as_one_does(folders, in_threads, ranks):
    prompt = random_ids(20)[0].tolist()
    options = {"dtype": "float32", "device": "cpu", "speculate": 2}
    _, expected = drafts_of(snugfit.load(folders["glm"], **options), prompt, max_tokens=8)
    with snugfit.load(folders["glm"], **options, **ranks) as model:
        assert drafts_of(model, prompt, max_tokens=8)[1] == expected


def test_a_replayed_graph_hands_its_hidden_states_to_the_layer(tmp_path, monkeypatch):
    folder = with_last_block_as_mtp(tmp_path, "llama", {})
    prompt = random_ids(20)[0].tolist()
    options = {"dtype": "float32", "speculate": 2, "max_num_seqs": 4}
    _, expected = drafts_of(snugfit.load(folder, **options), prompt, max_tokens=8)
    with on_gpu(monkeypatch, folder, speculate=2, max_num_seqs=4) as (_, model):
        assert model._engine.runner.graphs
        assert drafts_of(model, prompt, max_tokens=8)[1] == expected


def test_a_sequence_that_overflows_fails_alone(tmp_path):
    folder = with_last_block_as_mtp(tmp_path, "llama", {})
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][9].fill_(torch.inf))
    engine = snugfit.load(folder, load_in_8bit=True, device="cpu")._engine
    sequences = [Sequence([9, 5], 6), Sequence([5, 6, 7, 8] * 3, 6)]
    with engine.submitted(sequences):
        while not all(sequence.finish_reason for sequence in sequences):
            engine.step()
    assert engine.proposer.mtp
    assert [sequence.finish_reason for sequence in sequences] == ["error", "length"]
