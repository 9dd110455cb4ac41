"""Writes conversion/compatibility/architectures.json from the installed transformers and an unzipped vLLM wheel.

python -m tests.write_architectures FOLDER/vllm
"""

import ast
import inspect
import json
import re
import sys
from collections import defaultdict
from pathlib import Path

import transformers
from transformers.conversion_mapping import _build_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.models.auto import modeling_auto
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

TABLE = Path(__file__).parents[1] / "src/snugfit/conversion/compatibility/architectures.json"
CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
GENERATING = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES | CAUSAL
NOT_SERVED_ALONE = ("_SPECULATIVE_DECODING_MODELS", "_TRANSFORMERS_BACKEND_MODELS")


def model_classes():
    """The class of each model type that generates text, except those that need a package that is not installed."""
    classes = {model_type: getattr(transformers, name, None) for model_type, name in GENERATING.items()}
    return {model_type: model for model_type, model in classes.items() if hasattr(model, "_get_dtype_plan")}


def converted_names():
    """For each model type, patterns of the stored names that a converter takes. Some are listed by a class's name."""
    patterns = defaultdict(set)
    for key, transforms in _build_checkpoint_conversion_mapping().items():
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        if not converters or not (key.islower() or hasattr(transformers, key)):  # a private class has no model type
            continue
        for converter in converters:
            model_type = key if key.islower() else getattr(transformers, key).config_class.model_type
            patterns[model_type].update(pattern.replace("\\", "") for pattern in converter.source_patterns)
    return dict(sorted(patterns.items()))


def types_that_stack_experts():
    return [name for name, patterns in converted_names().items() if any("experts.*" in each for each in patterns)]


def converted_weights():
    """The converters of `.weight` tensors, which the compressed-tensors quantizer takes to be quantized."""
    weights = {}
    for model_type, patterns in converted_names().items():
        patterns = sorted(pattern for pattern in patterns if pattern.endswith(".weight"))
        if model_type not in GENERATING and "vision" in model_type:
            weights[model_type] = patterns
        else:  # a language model's experts have their own rules
            weights[model_type] = [pattern for pattern in patterns if "experts.*" not in pattern]
    return {model_type: patterns for model_type, patterns in weights.items() if patterns}


def expert_layers(classes):
    """For each model type, the formats in which transformers replaces its stacked experts by a module for each."""
    formats = {}
    for model_type, model in sorted(classes.items()):
        for name, patch in MODULES_TO_PATCH_FOR_QUANTIZATION.items():
            if hasattr(inspect.getmodule(model), name):
                formats[model_type] = sorted(method.value for method in patch["quantization_methods"])
    return formats


def transformers_tables():
    mappings = [names for name, names in vars(modeling_auto).items() if re.fullmatch("MODEL_.*_NAMES", name)]
    model_types = set().union(*mappings) & set(transformers.CONFIG_MAPPING.keys())
    in_float32 = {name: model._keep_in_fp32_modules_strict for name, model in model_classes().items()}
    return {
        "model_types": sorted(model_types),
        "stacks_experts": types_that_stack_experts(),
        "converted_weights": converted_weights(),
        "expert_layers": expert_layers(model_classes()),
        "float32": {name: sorted(patterns) for name, patterns in sorted(in_float32.items()) if patterns},
    }


def assignments(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Assign):
            yield ast.unparse(node.targets[0]), node.value
        elif isinstance(node, ast.AnnAssign):
            yield ast.unparse(node.target), node.value


def quantizes_embedding(vllm, module):
    """Whether a model's code gives its embedding the quantization config."""
    if module == "transformers":
        return True
    path = vllm / f"model_executor/models/{module}.py"
    if not path.is_file():
        return False
    code = path.read_text()
    calls = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call)]
    embeddings = [call for call in calls if ast.unparse(call.func) == "VocabParallelEmbedding"]
    if not embeddings:
        return "(LlamaModel)" in code or "(LlamaForCausalLM)" in code
    return all(any(keyword.arg == "quant_config" for keyword in call.keywords) for call in embeddings)


def suits_backend(model):
    """Whether vLLM's Transformers backend runs the model. It keeps no state other than self-attention's KV cache."""
    code = inspect.getsource(inspect.getmodule(model))
    return model.is_backend_compatible() and not re.search("Conv1d|recurrent_state|encoder_hidden_states", code)


def vllm_tables(vllm):
    registry = dict(assignments(vllm / "model_executor/models/registry.py"))
    removed = ast.literal_eval(registry["_PREVIOUSLY_SUPPORTED_MODELS"])
    modules = {}
    for table in map(ast.unparse, registry["_VLLM_MODELS"].values):
        if table not in NOT_SERVED_ALONE:
            modules |= {name: module for name, (module, _) in ast.literal_eval(registry[table]).items()}
    classes = {model_type: model for model_type, model in model_classes().items() if model_type in CAUSAL}
    by_backend = {name for name, model in classes.items() if suits_backend(model) and model.__name__ not in removed}
    module_of = dict.fromkeys(by_backend, "transformers")
    module_of |= {model_type: modules[name] for model_type, name in CAUSAL.items() if name in modules}
    configs = dict(assignments(vllm / "transformers_utils/config.py"))["_CONFIG_REGISTRY"]
    config_types = set()  # the model types for which vLLM has a config class
    for keyword in configs.keywords:
        if keyword.arg:
            config_types.add(keyword.arg)
        else:
            config_types.update(ast.literal_eval(keyword.value))
    return {
        "architectures": sorted(modules),
        "config_model_types": sorted(config_types),
        "backend_model_types": sorted(by_backend),
        "quantized_embedding": sorted(name for name, module in module_of.items() if quantizes_embedding(vllm, module)),
    }


def dumped(tables):
    """JSON with each list on one line, since there are thousands of names."""
    engines = []
    for engine, lists in tables.items():
        lines = ",\n".join(f'    "{name}": {json.dumps(values)}' for name, values in lists.items())
        engines.append(f'  "{engine}": {{\n{lines}\n  }}')
    return "{\n" + ",\n".join(engines) + "\n}\n"


if __name__ == "__main__":
    TABLE.write_text(dumped({"transformers": transformers_tables(), "vllm": vllm_tables(Path(sys.argv[1]))}))
