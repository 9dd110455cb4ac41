"""Finds an image among a prompt's tokens, and splits it into parts that can be encoded one at a time."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from snugfit.architectures.tiles import split_tiles
from snugfit.model.image_inputs import Inputs, token_inputs
from snugfit.model.vision import IMAGE_TOKEN


@dataclass(frozen=True)
class PromptLayout:
    text: str  # with the model's own mark for each image
    tokens: list[int]  # with an IMAGE_TOKEN for each feature
    position_ids: list[list[int]] | None
    # For each image, the positions of each part that is encoded alone. None if the prompt is encoded as a whole.
    parts: list[list[range]] | None

    @property
    def images_end(self) -> int:
        if self.parts:
            return self.parts[-1][-1].stop
        return len(self.tokens) - self.tokens[::-1].index(IMAGE_TOKEN)


def find_parts(inputs: Inputs, images: list[list[list[int]]], token_id: int) -> list[list[range]] | None:
    """`images` has the ids of each part of each image. Returns None unless all other tokens are plain text."""
    ids = inputs["input_ids"][0].tolist()
    is_marked = inputs["input_ids"][0] == token_id
    for name, tensor in token_inputs(inputs).items():
        if name != "input_ids":
            is_marked |= tensor[0].reshape(len(ids), -1).any(1)

    found = []
    end = 0
    for parts in images:
        run = find_run(ids, [token for part in parts for token in part], end)
        if run is None:
            return None
        is_marked[run.start : run.stop] = False
        borders = accumulate(map(len, parts), initial=run.start)
        found.append([range(start, stop) for start, stop in pairwise(borders)])
        end = run.stop
    return None if is_marked.any() else found


def find_run(ids: list[int], run: list[int], start: int = 0) -> range | None:
    """The first positions from `start` on at which `ids` has the tokens of `run`."""
    if not run:
        return None
    for position in range(start, len(ids) - len(run) + 1):
        if ids[position] == run[0] and ids[position : position + len(run)] == run:
            return range(position, position + len(run))
    return None


def split_image(inputs: Inputs, run: range, token_id: int, may_split: bool) -> list[Inputs]:
    """Returns the inputs for the tokens at `run`: for each tile if the prompt sets the tiles apart, or else for all.

    Other sequences then wait for one tile at most, and tiles in the prefix cache are skipped.
    """
    for_tokens = token_inputs(inputs)
    for_image = {name: value for name, value in inputs.items() if name not in for_tokens}
    ids = inputs["input_ids"][0].tolist()
    # A tile ends where text follows an image token, and the last takes the rest.
    ends = [end for end in run[1:] if ids[end - 1] == token_id != ids[end] and token_id in ids[end : run.stop]]
    tiles = split_tiles(for_image)
    if not may_split or len(tiles) != len(ends) + 1:
        tiles = [for_image]
        ends = []

    parts = []
    for tile, (start, end) in zip(tiles, pairwise([run.start, *ends, run.stop]), strict=True):
        parts.append(tile | {name: tensor[:, start:end] for name, tensor in for_tokens.items()})
    return parts
