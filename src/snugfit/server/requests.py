"""The bodies of requests, with OpenAI's names and vLLM's additions."""

import json
import logging
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

log = logging.getLogger(__name__)

MAX_CHOICES = 256
MAX_LOGPROBS = 20
MAX_SCHEMA_DEPTH = 64
MAX_SCHEMA_BYTES = 2**18
_NOT_SUPPORTED = {
    "allowed_token_ids", "audio", "bad_words", "chat_template", "continue_final_message", "functions", "guided_choice",
    "guided_grammar", "guided_regex", "include_stop_str_in_output", "prompt_embeds", "structured_outputs", "suffix",
    "truncate_prompt_tokens", "use_beam_search",
}  # fmt: skip
_HARMLESS = {"user", "metadata", "store", "service_tier"}
_noted: set[str] = set()  # unknown fields that have been logged


def _within_limits(schema: dict[str, Any]) -> dict[str, Any]:
    if _is_too_deep(schema) or len(json.dumps(schema, allow_nan=False)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"it may have {MAX_SCHEMA_DEPTH} levels and {MAX_SCHEMA_BYTES:,} characters")
    return schema


def _is_too_deep(schema: dict[str, Any]) -> bool:
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        next_level = []
        for node in level:
            children = node.values() if isinstance(node, dict) else node
            next_level += [child for child in children if isinstance(child, dict | list)]
        level = next_level
    return bool(level)


def _url_as_object(value: Any) -> Any:
    """Some clients send an image's URL as a bare string."""
    return {"url": value} if isinstance(value, str) else value


Schema = Annotated[dict[str, Any], AfterValidator(_within_limits)]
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


class StreamOptions(RequestObject):
    include_usage: bool = False


class SamplingBody(Body):
    """The fields that chats and completions have in common."""

    max_tokens: Count | None = None
    min_tokens: Count = 0
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, gt=0, le=1)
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
    cache_salt: str = Field(default="", max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        """The JSON schema that the answer must follow, if any."""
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


class ImageUrl(RequestObject):
    url: str


class TextPart(RequestObject):
    type: Literal["text"]
    text: str


class ImagePart(RequestObject):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, BeforeValidator(_url_as_object)]


class Call(RequestObject):
    name: str
    arguments: str | Schema = "{}"


class ToolCall(RequestObject):
    id: str = ""
    function: Call


class ChatMessage(RequestObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] = ""
    name: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None


class Function(RequestObject):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str = ""
    parameters: Schema = {"type": "object", "properties": {}, "additionalProperties": False}


class Tool(RequestObject):
    type: Literal["function"] = "function"
    function: Function


class ChatTemplateFields(RequestObject):
    tools: list[Tool] = Field(default=[], max_length=128)
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[Literal["enable_thinking", "thinking", "documents", "date_string"], Any] = {}


class ChatBody(SamplingBody, ChatTemplateFields):
    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: NumLogprobs | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True


class TokenizeBody(Body, ChatTemplateFields):
    prompt: str | None = None
    messages: list[ChatMessage] = []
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
