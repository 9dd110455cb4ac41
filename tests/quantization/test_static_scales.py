import torch

from snugfit.quantization.activations import ActivationQuantizer
from snugfit.quantization.levels import Levels
from snugfit.quantization.static_scales import MAX_SAMPLE_TOKENS, InputSample, best_headroom


def headroom_for(levels, first_token_peak, ordinary_peak=0):
    generator = torch.Generator().manual_seed(0)
    sample = InputSample(torch.device("cpu"), keeps_tokens=True)
    for _ in range(20):
        inputs = torch.randn(512, 64, generator=generator)
        inputs[127::128, 1] = ordinary_peak
        inputs[0, 0] = first_token_peak
        sample.add(inputs)
    assert MAX_SAMPLE_TOKENS // 2 <= len(sample.tokens) <= MAX_SAMPLE_TOKENS and sample.peak == first_token_peak
    return best_headroom(sample.errors(ActivationQuantizer(levels, "tensor"), torch.float32))


def test_int8_leaves_room_where_that_is_cheap_and_clips_where_it_is_not():
    assert headroom_for(Levels.integers(8), 6) > 1
    assert headroom_for(Levels.integers(8), 100, ordinary_peak=50) < 1
    assert headroom_for(Levels.integers(8), 100) == 1
