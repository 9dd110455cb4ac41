"""Each structure that the native kernels fuse, judged by stock transformers on the same weights."""

import pytest
import torch

import snugfit
from snugfit.engine.sequence import Sequence
from snugfit.kernels.cpu.kernels import instruction_sets
from snugfit.model.fused import fuse
from tests.helpers.layer_kinds import LAYER_KINDS
from tests.helpers.tiny import MOE_FAMILIES, edit_tensors, make_model, random_ids, stock_logits

pytestmark = pytest.mark.slow
IDS = random_ids(50)
_DELTA_NET = LAYER_KINDS["gated delta net"][1]
_DEEPSEEK = MOE_FAMILIES["deepseek_v3"]
_GROUPS = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
_SHARED = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
STRUCTURES = {
    "delta net and gated attention": ("qwen3_5_text", _DELTA_NET),
    "a gated shared expert": ("qwen3_5_moe_text", _DELTA_NET | _SHARED),
    "MLA and groups of experts": ("deepseek_v3", _DEEPSEEK | _GROUPS),
    "MLA with whole queries": ("deepseek_v3", _DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False}),
    "unnormalized sigmoids": ("deepseek_v3", _DEEPSEEK | {"norm_topk_prob": False}),
    "a shared MLP beside the experts": ("granitemoeshared", {"num_local_experts": 4, "shared_intermediate_size": 64}),
}


def make_structure(folder, structure):
    model_type, config = STRUCTURES[structure]
    make_model(folder, model_type, **config)

    def give_routers_a_bias(tensors):
        for name in tensors:
            if name.endswith("e_score_correction_bias"):
                tensors[name] = torch.randn_like(tensors[name]) / 4

    edit_tensors(folder, give_routers_a_bias)
    return folder


@pytest.fixture(scope="module", params=STRUCTURES)
def folder(request, tmp_path_factory):
    return make_structure(tmp_path_factory.mktemp("structure"), request.param)


def assert_near(actual, expected, tolerance=0.05):
    """Rounding to 8 bits costs these tiny models about 3%. A tie in a router may send a token to another expert."""
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < tolerance
    assert errors.flatten().sort().values[-4] < 2 * tolerance


def blocks_of(model):
    return model._engine.runner.model.blocks


@pytest.mark.parametrize("isa", [*instruction_sets()[:1], *instruction_sets()[-2:]])  # each width of vector
def test_fused_blocks_give_the_logits_of_stock_and_of_unfused_ones(folder, isa, monkeypatch):
    monkeypatch.setenv("SNUGFIT_ISA", isa)
    model = snugfit.load(folder, device="cpu", load_in_8bit=True)
    assert model.plan.paths == {"fused": [0, 1]}
    fused_logits = model.logits(IDS)
    assert_near(fused_logits, stock_logits(folder, IDS))
    for block in blocks_of(model):
        vars(block)["fused"] = None
    assert_near(fused_logits, model.logits(IDS), tolerance=0.02)


def test_fused_and_unfused_steps_share_a_cache_and_state(folder):
    """Three sequences run in chunks of 7 tokens, and every other step is unfused, as one with images is."""
    model = snugfit.load(folder, device="cpu", load_in_8bit=True, max_num_batched_tokens=7, max_num_seqs=3)
    fused = [block.fused for block in blocks_of(model)]
    prompts = [random_ids(length, seed=length) for length in (30, 9, 17)]
    logits = [[] for _ in prompts]
    sequences = []
    for prompt, chunks in zip(prompts, logits, strict=True):
        sequences.append(Sequence(prompt[0].tolist(), 0, on_prompt_logits=lambda _, x, to=chunks: to.append(x.clone())))

    def switch():
        for block, kernel in zip(blocks_of(model), fused, strict=True):
            vars(block)["fused"] = None if block.fused else kernel

    model._engine.complete(sequences, after_step=switch)
    expected = torch.cat([stock_logits(folder, prompt)[0] for prompt in prompts])
    assert_near(torch.cat([chunk for chunks in logits for chunk in chunks]), expected)


def test_gates_that_a_checkpoint_leaves_in_float_do_not_keep_a_block_unfused(tmp_path):
    source = make_structure(tmp_path / "source", "a gated shared expert")
    ignore = ["*in_proj_a", "*in_proj_b", "*shared_expert_gate"]
    snugfit.compress(source, tmp_path / "out", scheme="W8A16", algorithm="rtn", ignore=ignore, progress=False)
    model = snugfit.load(tmp_path / "out", device="cpu")
    assert model.plan.paths == {"fused": [0, 1]}
    assert_near(model.logits(IDS), stock_logits(source, IDS))


@pytest.mark.parametrize(
    ("model_type", "config", "fused_blocks"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, [0, 1]),
        ("gemma2", {"head_dim": 32}, [0, 1]),
        ("mixtral", MOE_FAMILIES["mixtral"], [0, 1]),
        ("deepseek_v3", _DEEPSEEK, [0]),
    ],
)
@pytest.mark.parametrize("worker_fuses", [True, False])
def test_ranks_sum_their_parts_whether_or_not_each_has_fused(
    tmp_path, in_threads, monkeypatch, model_type, config, fused_blocks, worker_fuses
):
    def fuse_by_rank(block, index, mixer, loader, slow_paths):
        return fuse(block, index, mixer, loader, slow_paths) if worker_fuses or loader.shard_plan.rank == 0 else None

    monkeypatch.setattr("snugfit.model.placed.fuse", fuse_by_rank)
    make_model(tmp_path, model_type, **config)
    with snugfit.load(tmp_path, device="cpu", load_in_8bit=True, tensor_parallel_size=2) as model:
        assert [block.index for block in blocks_of(model) if block.fused] == fused_blocks
        assert_near(model.logits(IDS), stock_logits(tmp_path, IDS))
