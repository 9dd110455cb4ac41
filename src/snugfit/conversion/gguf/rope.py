"""RoPE as llama.cpp's keys and tensors."""

import math
from typing import Any

import torch
from gguf import Keys
from torch import Tensor

from snugfit.conversion.gguf.language_model import LanguageModel

_YARN_TRUNCATE = "{arch}.rope.scaling.yarn_truncate"
_BETAS = {
    "beta_fast": (Keys.Rope.SCALING_YARN_BETA_FAST, 32),
    "beta_slow": (Keys.Rope.SCALING_YARN_BETA_SLOW, 1),
}
_NOT_ROTATED = 1e30  # as a frequency's divisor
# The kinds of scaling that are stored as tensors, and the architectures that read those.
_AS_TENSORS = {"llama3": ("llama", "granite", "granitemoe"), "longrope": ("phi3",), "proportional": ("gemma4",)}


class Rope:
    def __init__(self, model: LanguageModel, head_dim: int) -> None:
        self.model = model
        self.head_dim = head_dim
        self.tensors: dict[str, Tensor] = {}
        self.notes: list[str] = []
        self.values: dict[str, Any] = {}

        parameters = model.config["rope_parameters"]
        self.parameters: dict[str, Any] = parameters.get("full_attention") or parameters
        self.prefix = "full_attention_" if "full_attention" in parameters else ""
        self.module = getattr(model.source.model.get_submodule(model.decoder_name), "rotary_emb", None)
        if "position_embedding_type" in model.config and model.architecture.startswith("granite"):
            self.values[Keys.Rope.SCALING_FINETUNED] = self.module is not None  # there it says whether RoPE is used
        self.values[Keys.Rope.FREQ_BASE] = float(self.parameters["rope_theta"])
        self.values[Keys.Rope.DIMENSION_COUNT] = self._num_dimensions()
        sections = getattr(self.module, "mrope_section", None) or self.parameters.get("mrope_section")
        if sections:  # text does not depend on them, but llama.cpp asks for them
            self.values[Keys.Rope.DIMENSION_SECTIONS] = [*sections, 0]
        if self.prefix:
            self._add_sliding(parameters.get("sliding_attention") or self.parameters)
        self._add_scaling(self.parameters["rope_type"])

    def _num_dimensions(self) -> int:
        if self.parameters["rope_type"] == "proportional":
            return self.head_dim
        return int(self.head_dim * self.parameters.get("partial_rotary_factor", 1.0))

    def _add_sliding(self, parameters: dict[str, Any]) -> None:
        if parameters["rope_type"] != "default":
            self.model.refuse(f"llama.cpp has no {parameters['rope_type']} rope scaling in sliding-window layers")
        self.values[Keys.Rope.FREQ_BASE_SWA] = float(parameters["rope_theta"])

    def _add_scaling(self, kind: str) -> None:
        architecture = self.model.architecture
        if kind not in ("default", "linear", "yarn") and architecture not in _AS_TENSORS.get(kind, ()):
            self.model.refuse(f"llama.cpp's {architecture} has no {kind} rope scaling")
        if kind in ("linear", "yarn"):
            self.values[Keys.Rope.SCALING_TYPE] = kind
            self.values[Keys.Rope.SCALING_FACTOR] = self._factor()
        original_context = self._original_context()
        if kind in ("yarn", "longrope") or (architecture == "phi3" and original_context):
            self.values[Keys.Rope.SCALING_ORIG_CTX_LEN] = original_context

        if kind == "yarn":
            self._add_yarn()
        elif kind == "longrope":
            self.values[Keys.Rope.SCALING_ATTN_FACTOR] = float(self._computed("attention_scaling"))
            for length in ("long", "short"):
                factors = self.parameters[f"{length}_factor"]
                self.tensors[f"rope_factors_{length}.weight"] = torch.tensor(factors, dtype=torch.float32)
        elif kind in _AS_TENSORS or architecture == "gemma4":
            exponents = torch.arange(0, self.head_dim, 2) / self.head_dim
            divisors = self.parameters["rope_theta"] ** -exponents / self._computed("inv_freq")
            self.tensors["rope_freqs.weight"] = divisors.clamp(max=_NOT_ROTATED)

    def _add_yarn(self) -> None:
        parameters = self.parameters
        architecture = self.model.architecture
        for name, (key, default) in _BETAS.items():
            beta = parameters.get(name) or default
            if beta != default and architecture != "mistral3":
                self.model.refuse(f"YaRN's {name} is {beta}, and llama.cpp's {architecture} takes it to be {default}")
            self.values[key] = float(beta)
        if not parameters.get("truncate", True):
            self.values[_YARN_TRUNCATE] = False
            self.notes.append("llama.cpp rounds the ends of YaRN's ramp, unlike this model, so logits differ a little.")

        # What llama.cpp multiplies cos and sin by, unless it is told of a further factor.
        assumed_scaling = 1 + 0.1 * math.log(max(self._factor(), 1))
        all_dim = parameters.get("mscale_all_dim")
        if all_dim and architecture == "deepseek2":
            self.values[Keys.Rope.SCALING_YARN_LOG_MUL] = 0.1 * all_dim
            assumed_scaling = 1.0
        elif all_dim and architecture == "mistral3":
            self.values[Keys.Rope.SCALING_YARN_LOG_MUL] = float(all_dim)
            assumed_scaling /= 1 + all_dim * (assumed_scaling - 1)
        if "llama_4_scaling_beta" in parameters:
            self.values[Keys.Attention.TEMPERATURE_SCALE] = float(parameters["llama_4_scaling_beta"])

        further_factor = self._computed("attention_scaling") / assumed_scaling
        is_assumed = math.isclose(further_factor, 1, rel_tol=1e-6)
        if architecture == "deepseek2" and not (all_dim and is_assumed):
            self.model.refuse("llama.cpp's deepseek2 needs YaRN's mscale and mscale_all_dim to be given and equal")
        if not is_assumed:
            self.values[Keys.Rope.SCALING_ATTN_FACTOR] = float(further_factor)
            self.values[Keys.Rope.SCALING_YARN_ATTN_FACTOR] = float(further_factor * assumed_scaling)  # for others

    def _factor(self) -> float:
        stated = self.parameters.get("factor")
        return float(stated or self.model.config["max_position_embeddings"] / self._original_context())

    def _original_context(self) -> Any:
        key = "original_max_position_embeddings"
        return self.parameters.get(key) or self.model.config.get(key)

    def _computed(self, name: str) -> Any:
        """What transformers has worked out from the parameters."""
        return getattr(self.module, self.prefix + name)
