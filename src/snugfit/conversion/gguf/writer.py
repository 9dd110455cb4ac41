"""Writes one GGUF file, a tensor at a time."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import gguf
import numpy as np

from snugfit.checkpoint.gguf.metadata import PROBLEMS_KEY, SMOOTHED_KEY
from snugfit.checkpoint.sidefiles import SMOOTHED
from snugfit.conversion.compatibility.plan import Plan
from snugfit.conversion.gguf.comparison import compare
from snugfit.conversion.gguf.language_model import LanguageModel
from snugfit.conversion.gguf.metadata import Metadata
from snugfit.conversion.gguf.tensors import gguf_tensors
from snugfit.conversion.gguf.translation import translate
from snugfit.formats.codecs.tensors import bytes_of
from snugfit.model.generation_config import generation_stop_tokens
from snugfit.model.tokenizer import Tokenizer
from snugfit.utils.progress import ProgressCallback

log = logging.getLogger(__name__)


class GgufFile:
    """The constructor checks that llama.cpp will run the model, and tokenize, as transformers does."""

    def __init__(self, model: LanguageModel, plan: Plan) -> None:
        self.model = model
        self.tensors = gguf_tensors(model, plan)
        self.metadata = Metadata(model, shapes={name: tensor.shape for name, tensor in self.tensors.items()})
        tokenizer = Tokenizer(model.source)
        self.vocabulary = translate(tokenizer, generation_stop_tokens(model.source))
        self.notes = self.metadata.notes + compare(self.vocabulary, tokenizer)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def log_notes(self) -> None:
        self.model.note_what_is_left_out()
        for note in self.notes:
            log.warning("%s", note)

    def write(self, path: Path, update: ProgressCallback, failure: Sequence[str] = (), mix: str | None = None) -> int:
        """Returns the file's size. `failure` holds the reasons why the model failed its verification, if it did."""
        self._write_header(path, failure, mix)
        with path.open("ab") as file:
            _align(file)
            for values in self.metadata.tensors.values():
                file.write(bytes_of(values))
                _align(file)
            for index, tensor in enumerate(self.tensors.values()):
                update(tensor.name, index / len(self.tensors))
                written = sum(file.write(bytes_of(chunk)) for chunk in tensor.chunks(self.model.source.checkpoint))
                if written != tensor.nbytes:
                    raise RuntimeError(f"{tensor.name} was planned as {tensor.nbytes} bytes, not {written}")
                _align(file)
        return path.stat().st_size

    def _write_header(self, path: Path, failure: Sequence[str], mix: str | None) -> None:
        writer = gguf.GGUFWriter(path, self.model.architecture)
        self.metadata.add_to(writer)
        writer.add_file_type(self._file_type(mix))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        if self.model.source.checkpoint.config.get(SMOOTHED):
            writer.add_bool(SMOOTHED_KEY, True)
        if failure:
            writer.add_array(PROBLEMS_KEY, list(failure))
        self.vocabulary.add_to(writer)

        float32 = np.dtype(np.float32)
        for name, values in self.metadata.tensors.items():
            writer.add_tensor_info(name, values.shape, float32, values.nbytes)
        for name, tensor in self.tensors.items():
            ggml_type = gguf.GGMLQuantizationType[tensor.type_name]
            writer.add_tensor_info(name, tensor.shape, float32, tensor.nbytes, raw_dtype=ggml_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()

    def _file_type(self, mix: str | None) -> gguf.LlamaFileType:
        """A file that is no named mix is labelled by the type that takes up most of its blocks' bytes."""
        bytes_by_type: Counter[str] = Counter()
        for name, tensor in self.tensors.items():
            if name.startswith("blk."):
                bytes_by_type[tensor.type_name] += tensor.nbytes
        label = mix or max(bytes_by_type, key=bytes_by_type.__getitem__)
        known = gguf.LlamaFileType.__members__
        spellings = (f"MOSTLY_{label}", f"MOSTLY_{label}_M", f"MOSTLY_{label}_MOE", f"ALL_{label}")
        return next(known[spelling] for spelling in spellings if spelling in known)


def _align(file: BinaryIO) -> None:
    file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
