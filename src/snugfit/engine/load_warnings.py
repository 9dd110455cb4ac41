"""What a user should know about a checkpoint and its plan as the model loads."""

import logging

from snugfit.architectures.meta_model import MetaModel
from snugfit.architectures.spec import ModelSpec
from snugfit.checkpoint.record import recorded_failure
from snugfit.config.engine_config import EngineConfig, ModelConfig
from snugfit.planner.report import Plan, describe_paths
from snugfit.planner.slow_paths import FUSED

log = logging.getLogger(__name__)

_MAX_LISTED_TENSORS = 5


def warn_about_checkpoint(meta_model: MetaModel, config: ModelConfig) -> None:
    problems = recorded_failure(meta_model.checkpoint.folder)
    if problems:
        log.warning("This model failed its verification. %s", problems[0])

    unknown = meta_model.unknown
    if unknown:
        listed = ", ".join(unknown[:_MAX_LISTED_TENSORS])
        log.warning("%d stored tensors are not part of the model: %s.", len(unknown), listed)

    for problem in meta_model.catalog.problems:
        log.warning("%s snugfit goes by the zero points.", problem)

    has_activation_scales = any(entry.scheme and entry.scheme.activations for entry in meta_model.entries.values())
    if has_activation_scales and not config.round_activations:
        log.warning("The checkpoint's activation scales are not applied. --round-activations applies them.")


def warn_about_plan(plan: Plan, spec: ModelSpec, config: EngineConfig) -> None:
    if not config.cache.max_model_len and plan.max_model_len < spec.max_model_len:
        planned = f"{plan.max_model_len:,}"
        supported = f"{spec.max_model_len:,}"
        log.warning("Using a context of %s tokens, which fits, of the model's %s.", planned, supported)

    if plan.max_num_seqs < config.scheduler.max_num_seqs:
        log.warning("Running at most %d sequences at once, since each keeps state.", plan.max_num_seqs)

    if plan.offloaded:
        counts = [f"{len(device['blocks'])} on {device['name']}" for device in plan.devices if device["blocks"]]
        log.warning("Weights are offloaded. Of %d blocks: %s.", spec.num_layers, ", ".join(counts))
        experts = [f"{device['experts']:,} on {device['name']}" for device in plan.devices if device["experts"]]
        if experts:
            log.warning("Routed experts: %s.", ", ".join(experts))

    for sentence in plan.slow_paths:
        log.warning("%s", sentence)


def log_paths(plan: Plan) -> None:
    level = logging.INFO if list(plan.paths) == [FUSED] else logging.WARNING
    log.log(level, "%s", describe_paths(plan))
