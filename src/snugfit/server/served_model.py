"""What a request's `model` chooses: the model itself, or one of its adapters."""

from functools import cached_property

from snugfit.engine.defaults import default_sampling
from snugfit.engine.prompts import InputProcessor
from snugfit.model.chat_tokenizer import ChatTokenizer
from snugfit.server.logprobs import LogprobFormatter


class ServedModel:
    def __init__(self, name: str, processor: InputProcessor) -> None:
        self.name = name  # that responses carry
        self.processor = processor
        self.default_sampling = default_sampling(processor.meta_model, always_samples=True)

    @property
    def tokenizer(self) -> ChatTokenizer:
        return self.processor.tokenizer

    @cached_property
    def logprob_formatter(self) -> LogprobFormatter:
        return LogprobFormatter(self.processor)
