"""What a block passes on besides its hidden states, for when the next block runs later or on another rank."""

from collections.abc import MutableMapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from snugfit.architectures.spec import BlockSpec, ModelSpec
from snugfit.architectures.stubs import first_output
from snugfit.architectures.tensors import arguments_by_key, from_bytes, map_tensors, to_bytes


@dataclass(frozen=True)
class Handover:
    outputs: list[Any] = field(default_factory=list)  # those after the hidden states, such as an indexer's choices
    # The contents of the containers that all blocks share, such as Gemma 4's keys and values. By position or keyword.
    containers: dict[int | str, Any] = field(default_factory=dict)
    earlier: dict[int, Tensor] = field(default_factory=dict)  # the hidden states that are read later, by step

    @classmethod
    def from_bytes(cls, data: bytes, like: Tensor) -> "Handover":
        return cls(**map_tensors(lambda tensor: tensor.to(like.device), from_bytes(data)))

    def to_bytes(self) -> bytes:
        return to_bytes(vars(self))

    def after(
        self, step: int, spec: ModelSpec, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> "Handover":
        """Adds what one more block has left. An output that it leaves empty keeps its last value."""
        outputs = [] if isinstance(output, Tensor) else list(output[1:])
        for position, earlier in enumerate(self.outputs[: len(outputs)]):
            if outputs[position] is None:
                outputs[position] = earlier
        containers: dict[int | str, Any] = {}
        for key, value in arguments_by_key(args, kwargs).items():
            if isinstance(value, MutableMapping):
                containers[key] = dict(value)
            elif isinstance(value, list):
                containers[key] = list(value)
        kept = {step: first_output(output).clone()} if step in spec.read_later else {}
        return Handover(outputs, containers, self.earlier | kept)

    def replay(self, step: int, block: BlockSpec, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Does to a block's arguments what the block did, and returns what it returned.

        `hidden` is the output of the last block that has run, which serves for any that is not read later.
        """
        hidden = self.earlier.get(step, hidden)
        arguments = arguments_by_key(args, kwargs)
        for key, contents in self.containers.items():
            if isinstance(contents, dict):
                arguments[key].update(contents)
            else:
                arguments[key][:] = contents
        if block.output_length is None:
            return hidden
        missing = block.output_length - 1 - len(self.outputs)
        return (hidden, *self.outputs, *[None] * missing)


def hidden_states_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]


def with_hidden_states(
    hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        return (hidden, *args[1:]), kwargs
    return args, kwargs | {"hidden_states": hidden}


def skip_block(block: BlockSpec, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a block, and passes its input on."""
    return Handover().replay(0, block, hidden_states_of(args, kwargs), args, kwargs)
