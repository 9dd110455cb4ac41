"""The bodies of requests, with OpenAI's names and vLLM's additions."""

import json
import logging
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

from snugfit.engine.grammar import Structure
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

MAX_CHOICES = 256
MAX_LOGPROBS = 20
MAX_SCHEMA_DEPTH = 64
MAX_SCHEMA_BYTES = 2**18
_NOT_SUPPORTED = {
    "allowed_token_ids", "audio", "bad_words", "chat_template", "functions", "include_stop_str_in_output",
    "prompt_embeds", "suffix", "truncate_prompt_tokens", "use_beam_search",
    "guided_choice", "guided_grammar", "guided_regex",
}  # fmt: skip
_HARMLESS = {"user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}
_noted: set[str] = set()  # unknown fields that have been logged


def within_depth(value: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [value]
    for _ in range(MAX_SCHEMA_DEPTH):
        next_level = []
        for node in level:
            children = node.values() if isinstance(node, dict) else node
            next_level += [child for child in children if isinstance(child, dict | list)]
        level = next_level
    if level:
        raise ValueError(f"it may have {MAX_SCHEMA_DEPTH} levels")
    return value


def _within_size(value: Any) -> Any:
    if len(json.dumps(value, allow_nan=False)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"it may have {MAX_SCHEMA_BYTES:,} characters")
    return value


def _parsed_if_text(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except RecursionError:
        raise ValueError(f"it may have {MAX_SCHEMA_DEPTH} levels") from None


Schema = Annotated[dict[str, Any], AfterValidator(within_depth), AfterValidator(_within_size)]
GrammarText = Annotated[str, Field(min_length=1, max_length=MAX_SCHEMA_BYTES)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Stop = Annotated[str, Field(max_length=256)]
Stops = Annotated[list[Stop], Field(max_length=64)] | Stop


class RequestObject(BaseModel):
    """A JSON object anywhere in a request."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None}


class Body(RequestObject):
    """The whole body of a request."""

    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _note_unknown(cls, values: Any) -> Any:
        """Refuses fields that are known but not supported, and logs other unknown ones once."""
        if not isinstance(values, dict):
            return values
        for key in values.keys() - cls.model_fields.keys() - _HARMLESS:
            if values[key] and key in _NOT_SUPPORTED:
                raise ValueError(f"{key} is not supported")
            if key not in _noted and len(key) < 64 and len(_noted) < 64:
                _noted.add(key)
                log.warning("Requests have the field %a, which has no effect here.", key)
        return values


class JsonSchema(RequestObject):
    definition: Schema = Field(default={}, alias="schema")


class ResponseFormat(RequestObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(RequestObject):
    model_config = ConfigDict(extra="forbid")  # its other options would change the answer

    definition: Annotated[Schema, BeforeValidator(_parsed_if_text)] | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: GrammarText | None = None
    choice: Annotated[list[str], Field(min_length=1), AfterValidator(_within_size)] | None = None
    grammar: GrammarText | None = None

    @property
    def structures(self) -> list[Structure]:
        candidates = [
            Structure("json", self.definition),
            Structure("json", {"type": "object"} if self.json_object else None),
            Structure("regex", self.regex),
            Structure("choice", self.choice),
            Structure("grammar", self.grammar),
        ]
        return [structure for structure in candidates if structure.definition is not None]


class StreamOptions(RequestObject):
    include_usage: bool = False


class SamplingBody(Body):
    """The fields that chats and completions have in common."""

    max_tokens: Count | None = None
    min_tokens: Count = 0
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=1e-3, le=1e3)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default={}, max_length=1024)
    stop: Stops = []
    stop_token_ids: list[Count] = Field(default=[], max_length=1024)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: NumLogprobs | None = None
    response_format: ResponseFormat | None = None
    guided_json: Schema | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    cache_salt: str = Field(default="", max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def structure(self) -> Structure | None:
        """What the answer's text must follow, if anything."""
        structures = self.structured_outputs.structures
        if self._schema is not None:
            structures.append(Structure("json", self._schema))
        if len(structures) > 1:
            raise InputError("Give only one of response_format and the kinds of structured_outputs.")
        return structures[0] if structures else None

    @property
    def _schema(self) -> dict[str, Any] | None:
        response_format = self.response_format
        if not response_format or response_format.type == "text":
            return self.guided_json
        if response_format.json_schema and response_format.json_schema.definition:
            return response_format.json_schema.definition
        return {"type": "object"}


class CompletionBody(SamplingBody):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: Count | None = 16
    echo: bool = False
    logprobs: NumLogprobs | None = None
    best_of: int | None = None
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: list[Count]


class WorkerBody(Body):
    """The body of a request to a LLaVA worker, with LLaVA's defaults."""

    prompt: str
    images: list[str] = []
    temperature: float = Field(default=1.0, ge=0, le=100)
    top_p: float = Field(default=1.0, ge=0, le=1)
    max_new_tokens: Count = 256
    stop: Stop = ""
