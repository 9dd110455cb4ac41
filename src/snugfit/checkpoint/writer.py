"""Safetensors shards that are laid out first and then filled one tensor at a time."""

import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from snugfit.checkpoint.durable import sync
from snugfit.checkpoint.header import DTYPE_BITS, StoredTensor, TensorSpec, encode_header, parse_header
from snugfit.checkpoint.jsonfile import write_json
from snugfit.checkpoint.reader import INDEX, SINGLE_SHARD

SHARD_BYTES = 5 * 10**9


def split_into_shards(specs: Mapping[str, TensorSpec], limit: int) -> list[dict[str, TensorSpec]]:
    shards: list[dict[str, TensorSpec]] = []
    free_bytes = 0
    for name, spec in specs.items():
        if not shards or spec.nbytes > free_bytes:
            shards.append({})
            free_bytes = limit
        shards[-1][name] = spec
        free_bytes -= spec.nbytes
    return shards


class ShardWriter:
    """Writes tensors in any order. Given `checksums`, it resumes with shards that already hold those tensors."""

    def __init__(
        self,
        folder: Path,
        specs: Mapping[str, TensorSpec],
        shard_bytes: int = SHARD_BYTES,
        checksums: Mapping[str, int] | None = None,
    ) -> None:
        self.folder = folder
        self.checksums = dict(checksums or {})
        self._unflushed: dict[str, int] = {}
        self.tensors: dict[str, StoredTensor] = {}
        self.headers: dict[Path, bytes] = {}
        shards = split_into_shards(specs, shard_bytes)
        for number, shard in enumerate(shards, 1):
            file_name = SINGLE_SHARD if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
            path = folder / file_name
            # Putting the widest dtypes first keeps every tensor aligned for readers that map the file.
            widest_first = sorted(shard.items(), key=lambda item: -DTYPE_BITS[item[1].dtype])
            header = encode_header(dict(widest_first))
            if checksums is None:
                path.write_bytes(header)
            self.headers[path] = header
            self.tensors |= parse_header(header[8:], path)

    def has_planned_headers(self) -> bool:
        """Whether the shards on disk have this writer's layout. Shards in another layout cannot be resumed."""
        for path, header in self.headers.items():
            if not path.is_file():
                return False
            with path.open("rb") as file:
                if file.read(len(header)) != header:
                    return False
        return True

    def write(self, name: str, pieces: Iterable[memoryview]) -> None:
        tensor = self.tensors[name]
        checksum = 0
        with tensor.path.open("r+b") as file:
            file.seek(tensor.offset)
            for piece in pieces:
                file.write(piece)
                checksum = zlib.crc32(piece, checksum)
            if file.tell() != tensor.offset + tensor.nbytes:
                raise RuntimeError(f"{name} was planned as {tensor.nbytes} bytes, not {file.tell() - tensor.offset}")
        self.checksums[name] = checksum
        self._unflushed[name] = checksum

    def flush(self) -> dict[str, int]:
        """Syncs the tensors written since the last call to disk, and returns their checksums."""
        flushed = self._unflushed
        self._unflushed = {}
        sync({self.tensors[name].path for name in flushed})
        return flushed

    def finish(self) -> None:
        """Checks that every tensor was written, and writes the index if one is needed."""
        unwritten = self.tensors.keys() - self.checksums.keys()
        if unwritten:
            raise RuntimeError(f"planned but never written: {sorted(unwritten)}")
        # Copied .safetensors files count too, because without an index vLLM loads them all.
        if len(list(self.folder.glob("*.safetensors"))) > 1:
            weight_map = {name: tensor.path.name for name, tensor in sorted(self.tensors.items())}
            total_size = sum(tensor.nbytes for tensor in self.tensors.values())
            write_json(self.folder / INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
