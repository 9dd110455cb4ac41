"""Which parts of a placed model will run on a slow path, and why."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from snugfit.architectures.spec import MixerSpec
from snugfit.config.constants import ACTIVATION_GROUP_SIZE, MAX_CAPTURED_BATCH, has_native_kernel
from snugfit.config.engine_config import EngineConfig
from snugfit.planner import obstacles
from snugfit.planner.budgets import CPU, DISK
from snugfit.planner.device_map import DeviceMap
from snugfit.planner.inventory import EMBEDDING, HEAD
from snugfit.planner.planner import Placement
from snugfit.planner.sharding import has_sharded_heads
from snugfit.planner.snapshots import wanted_snapshots

DRAFT_PREFIX = "In the draft model: "
CANNOT_REWIND = "Speculative decoding is off: state on the general path cannot be rewound."

# The paths of a block. These values appear in a plan's JSON.
GENERAL = "general"  # it, or its mixer, takes one sequence at a time
PACKED = "packed"
FUSED = "fused"


@dataclass(frozen=True)
class BlockObstacles:
    """What keeps one block from each fast path. With an obstacle to the kernels, the others do not matter."""

    kernels: str | None = None
    fused_block: str | None = None
    fused_experts: str | None = None
    general_mixers: tuple[MixerSpec, ...] = ()  # those that take one sequence at a time


def block_obstacles(device_map: DeviceMap, config: EngineConfig, index: int) -> BlockObstacles:
    inventory = device_map.costs.inventory
    spec = inventory.spec
    block = inventory.blocks[index]
    device = device_map.devices[index]
    on_gpu = device not in (CPU, DISK)
    reason = obstacles.kernels_obstacle(config.model, inventory.dtype, on_gpu)
    mixers = spec.blocks[index].mixers
    if reason:
        return BlockObstacles(kernels=reason, general_mixers=mixers)
    mixers = tuple(mixer for mixer in mixers if not mixer.has_kernels)

    fused_experts = None
    if moe := spec.blocks[index].moe:
        fused_experts = obstacles.fused_experts_obstacle(moe, block, config.model, on_gpu)
        if device == DISK:
            fused_experts = "offloaded experts are read from disk one at a time"
        elif device == CPU and device_map.prefetch_gpu:
            fused_experts = "offloaded experts are sent to the GPU one at a time"

    fused_block = obstacles.fused_block_obstacle(block, config, on_gpu)
    if not on_gpu:  # the native block runs its experts itself
        fused_block = fused_block or fused_experts
    return BlockObstacles(fused_block=fused_block, fused_experts=fused_experts, general_mixers=mixers)


def host_experts_obstacle(device_map: DeviceMap, config: EngineConfig, index: int) -> str | None:
    """Why the CPU cannot run a block's offloaded experts in one native call."""
    inventory = device_map.costs.inventory
    moe = inventory.spec.blocks[index].moe
    assert moe
    if device_map.offloaded_experts[index].device == DISK:
        return "they are read from disk one at a time"
    reason = obstacles.kernels_obstacle(config.model, inventory.dtype, on_gpu=False)
    return reason or obstacles.fused_experts_obstacle(moe, inventory.blocks[index], config.model, on_gpu=False)


def cuda_graphs_obstacle(placement: Placement) -> str | None:
    """A graph needs one GPU of each rank to hold all blocks, and nothing in them to wait for the host."""
    config = placement.config
    device_map = placement.ranks[0]
    if config.model.enforce_eager:
        return "--enforce-eager was given"
    if placement.has_offloaded_experts:
        return "some experts run on the CPU"
    spec = device_map.costs.inventory.spec
    if spec.general_reason or any(not mixer.has_kernels for block in spec.blocks for mixer in block.mixers):
        return "some layers run one sequence at a time"
    if spec.has_state:
        return "some layers keep state outside pages"
    if config.parallel.pipeline_parallel_size > 1:
        return "the blocks are split between ranks"
    return next(filter(None, (_rank_graphs_obstacle(rank, config) for rank in placement.ranks)), None)


def _rank_graphs_obstacle(device_map: DeviceMap, config: EngineConfig) -> str | None:
    if len({device_map.devices[part] for part in (*device_map.costs.blocks, HEAD)}) > 1:
        return "the blocks and the output layer are on several devices"
    for index in device_map.costs.blocks:
        found = block_obstacles(device_map, config, index)
        if found.kernels:
            return found.kernels
        if found.fused_experts:
            return "the experts run one by one"
    return None


def overlap_obstacle(placement: Placement) -> str | None:
    """Why a step is not launched while the last one runs. Where the CPU computes, that would only delay each token."""
    if placement.config.parallel.pipeline_parallel_size > 1:
        return "the blocks are split between ranks"
    if placement.has_offloaded_experts or placement.num_host_blocks:
        return "the CPU computes some of each step"
    for device_map in placement.ranks:
        if device_map.devices[HEAD] in (CPU, DISK):
            return "the CPU computes some of each step"
        if device_map.devices.get(EMBEDDING) in (CPU, DISK):
            return "the CPU looks each token up in the embedding"
    return None


def paths_of(placement: Placement, unfused: Collection[int] = ()) -> dict[str, list[int]]:
    """The blocks that take each path. `unfused` are those that turned out so as they loaded."""
    spec = placement.ranks[0].costs.inventory.spec
    all_unfused = set(unfused)
    with_general_mixer = set()
    for device_map in placement.ranks:
        for index in device_map.costs.blocks:
            found = block_obstacles(device_map, placement.config, index)
            if found.kernels or found.fused_block:
                all_unfused.add(index)
            if found.general_mixers:
                with_general_mixer.add(index)

    paths: dict[str, list[int]] = {GENERAL: [], PACKED: [], FUSED: []}
    for index in range(spec.num_layers):
        if spec.general_reason or index in with_general_mixer:
            paths[GENERAL].append(index)
        elif index in all_unfused:
            paths[PACKED].append(index)
        else:
            paths[FUSED].append(index)
    return {path: blocks for path, blocks in paths.items() if blocks}


def _general_mixers(placement: Placement) -> dict[int, set[MixerSpec]]:
    """By block, those that take one sequence at a time on any rank."""
    mixers: dict[int, set[MixerSpec]] = defaultdict(set)
    for device_map in placement.ranks:
        for index in device_map.costs.blocks:
            mixers[index].update(block_obstacles(device_map, placement.config, index).general_mixers)
    return mixers


def _has_general_state(placement: Placement) -> bool:
    if placement.ranks[0].costs.inventory.spec.general_reason:
        return True
    return any(mixer.has_state for mixers in _general_mixers(placement).values() for mixer in mixers)


def slow_paths_of(placement: Placement) -> list[str]:
    """A sentence for each slow path that the placed model will take, with its reason."""
    sentences = [
        *_general_paths(placement),
        *_slow_blocks(placement),
        *_slow_layers(placement),
        *_replicated_layers(placement),
        *_without_cuda_graphs(placement),
        *_limited_prefix_caching(placement),
    ]
    inventory = placement.ranks[0].costs.inventory
    if placement.config.scheduler.num_draft_tokens and _has_general_state(placement):
        sentences.append(CANNOT_REWIND)
    if inventory.mtp_obstacle:
        sentences.append(f"The multi-token prediction layer is not used: {inventory.mtp_obstacle}.")
    draft = placement.draft
    if draft:
        for sentence in [*_slow_blocks(draft), *_slow_layers(draft)]:
            sentences.append(DRAFT_PREFIX + sentence)
    return sentences


def _limited_prefix_caching(placement: Placement) -> Iterator[str]:
    if not placement.config.cache.enable_prefix_caching:
        return
    reason = placement.ranks[0].costs.prefix_caching_obstacle
    count = placement.cache_size.num_snapshots
    wanted = wanted_snapshots(placement.ranks)
    remedy = " A shorter --max-model-len makes room." if count < wanted else ""
    if reason:
        yield f"Prefix caching is off: {reason}.{remedy}"
    elif count < wanted:
        yield f"Prefix caching remembers fewer chats: there is memory for {count} of {wanted} snapshots.{remedy}"


def _general_paths(placement: Placement) -> Iterator[str]:
    spec = placement.ranks[0].costs.inventory.spec
    if spec.general_reason:
        yield f"The model takes the general path, one sequence at a time: {spec.general_reason}."
    by_block = _general_mixers(placement).values()
    counts = Counter((mixer.name, mixer.has_state) for mixers in by_block for mixer in mixers)
    for (name, has_state), count in sorted(counts.items()):
        reason = "it keeps state from token to token" if has_state else "it reads the sequence's length"
        where = f"In {count} of {spec.num_layers} blocks"
        yield f"{where}, {name} takes the general path, one sequence at a time: {reason}."


def _slow_blocks(placement: Placement) -> Iterator[str]:
    spec = placement.ranks[0].costs.inventory.spec
    blocks_by_path = defaultdict(set)
    for device_map in placement.ranks:
        for index in device_map.costs.blocks:
            found = block_obstacles(device_map, placement.config, index)
            paths = {
                "take the reference path": found.kernels,
                "run unfused": None if spec.general_reason or found.general_mixers else found.fused_block,
                "run their experts one by one": found.fused_experts,
            }
            if index in device_map.offloaded_experts:
                paths["run their offloaded experts one by one"] = host_experts_obstacle(
                    device_map, placement.config, index
                )
            for path, reason in paths.items():
                if reason:
                    blocks_by_path[path, reason].add(index)
    for (path, reason), blocks in blocks_by_path.items():
        yield f"{len(blocks)} of {spec.num_layers} blocks {path}: {reason}."


def _slow_layers(placement: Placement) -> Iterator[str]:
    if placement.config.model.dtype or not (placement.num_host_blocks or placement.has_offloaded_experts):
        return
    schemes = placement.ranks[0].costs.inventory.schemes
    for scheme in sorted(schemes, key=str):
        if scheme.kind != "float" and not has_native_kernel(scheme):
            yield (
                f"Layers of {scheme} take the reference path: "
                f"the native kernels need groups of a multiple of {ACTIVATION_GROUP_SIZE}."
            )
    for name in sorted({name for rank in placement.ranks for name in _layers_with_cut_groups(rank)}):
        yield (
            f"Shards of {name} take the reference path: "
            "their borders leave groups that are too small for the native kernels."
        )


def _layers_with_cut_groups(rank: DeviceMap) -> Iterator[str]:
    """Shards follow the heads, which may be too few to end where a group does."""
    for part in set(rank.costs.inventory.blocks):
        for layer in part.items:
            if not (part.block and layer.is_linear and layer.scheme and has_native_kernel(layer.scheme)):
                continue
            name = layer.name.removesuffix(".weight")
            columns = rank.costs.shard_plan.shard(part.block, name, *layer.shape).columns
            if len(columns) < layer.shape[1] and not has_native_kernel(layer.scheme, columns):
                yield name


def _replicated_layers(placement: Placement) -> Iterator[str]:
    """What tensor parallelism leaves whole, so that every rank holds and computes it."""
    if placement.config.parallel.tensor_parallel_size == 1:
        return
    costs = placement.ranks[0].costs
    spec = costs.inventory.spec
    if not any(block.tp_styles for block in spec.blocks):
        sharded = "experts and the vocabulary are" if any(block.moe for block in spec.blocks) else "the vocabulary is"
        yield f"Only {sharded} sharded: the model has no tp_plan for its blocks. -pp divides them."
        return
    if spec.general_reason:
        yield "Every rank computes all attention and holds all the cache: the general path does not shard heads."
        return

    counts = Counter[tuple[str, str]]()
    for block in spec.blocks:
        whole = [found.name for found in block.attentions if not has_sharded_heads(block, found)]
        whole += [mixer.name for mixer in block.mixers if mixer.has_state]
        for name in dict.fromkeys(whole):
            is_planned = any(layer.startswith(f"{name}.") for layer, _ in block.tp_styles)
            reason = "it needs the whole output of its layers" if is_planned else "the model's tp_plan leaves it whole"
            counts[name, reason] += 1
    for (name, reason), count in counts.items():
        yield f"In {count} of {spec.num_layers} blocks, every rank computes {name} and holds all its cache: {reason}."


def _without_cuda_graphs(placement: Placement) -> Iterator[str]:
    if _block_devices(placement) <= {CPU, DISK}:
        return
    reason = cuda_graphs_obstacle(placement)
    if reason:
        yield f"Decoding runs without CUDA graphs: {reason}."
    elif placement.max_num_seqs > MAX_CAPTURED_BATCH:
        yield f"Steps of more than {MAX_CAPTURED_BATCH} sequences run without CUDA graphs: none is captured for them."
    reason = overlap_obstacle(placement)
    if not reason and placement.config.scheduler.num_draft_tokens:
        reason = "draft tokens are proposed from the last token"
    if reason:
        yield f"Each step waits for the one before: {reason}."


def _block_devices(placement: Placement) -> set[str]:
    return {device_map.devices[index] for device_map in placement.ranks for index in device_map.costs.blocks}
