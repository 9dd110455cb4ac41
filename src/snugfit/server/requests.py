"""The bodies of requests, with OpenAI's names and vLLM's additions."""

import json
import logging
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

log = logging.getLogger(__name__)

MAX_CHOICES, MAX_ALTERNATIVES = 256, 20
MAX_SCHEMA_DEPTH, MAX_SCHEMA_BYTES = 64, 2**18
_NOT_SUPPORTED = {
    "allowed_token_ids", "audio", "bad_words", "chat_template", "continue_final_message", "functions", "guided_choice",
    "guided_grammar", "guided_regex", "include_stop_str_in_output", "prompt_embeds", "structured_outputs", "suffix",
    "truncate_prompt_tokens", "use_beam_search",
}  # fmt: skip
_HARMLESS = {"user", "metadata", "store", "service_tier"}
_noted: set[str] = set()


def _within_limits(value: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [value]
    for _ in range(MAX_SCHEMA_DEPTH):
        inner = (node.values() if isinstance(node, dict) else node for node in level)
        level = [node for nodes in inner for node in nodes if isinstance(node, dict | list)]
    if level or len(json.dumps(value, allow_nan=False)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"it may have {MAX_SCHEMA_DEPTH} levels and {MAX_SCHEMA_BYTES:,} characters")
    return value


Schema = Annotated[dict[str, Any], AfterValidator(_within_limits)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Stop = Annotated[str, Field(max_length=256)]
Stops = Annotated[list[Stop], Field(max_length=64)] | Stop


class Part(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, values: Any) -> Any:
        return (
            {key: value for key, value in values.items() if value is not None} if isinstance(values, dict) else values
        )


class Body(Part):
    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _note_unknown(cls, values: Any) -> Any:
        for key in values.keys() - cls.model_fields.keys() - _HARMLESS if isinstance(values, dict) else ():
            if values[key] and key in _NOT_SUPPORTED:
                raise ValueError(f"{key} is not supported")
            if key not in _noted and len(key) < 64 and len(_noted) < 64:
                _noted.add(key)
                log.warning("Requests have the field %a, which has no effect here.", key)
        return values


class JsonSchema(Part):
    definition: Schema = Field(default={}, alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Part):
    include_usage: bool = False


class Generating(Body):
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
    prompt_logprobs: Alternatives | None = None
    response_format: ResponseFormat | None = None
    guided_json: Schema | None = None
    cache_salt: str = Field(default="", max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        if not (wanted := self.response_format) or wanted.type == "text":
            return self.guided_json
        return (wanted.json_schema and wanted.json_schema.definition) or {"type": "object"}


class CompletionBody(Generating):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: Count | None = 16
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int | None = None
    add_special_tokens: bool = True


class ImageUrl(Part):
    url: str


class TextPart(Part):
    type: Literal["text"]
    text: str


class ImagePart(Part):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value)]


class Call(Part):
    name: str
    arguments: str | Schema = "{}"


class ToolCall(Part):
    id: str = ""
    function: Call


class ChatMessage(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] = ""
    name: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None


class Function(Part):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str = ""
    parameters: Schema = {"type": "object", "properties": {}, "additionalProperties": False}


class Tool(Part):
    type: Literal["function"] = "function"
    function: Function


class Conversation(Part):
    tools: list[Tool] = Field(default=[], max_length=128)
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[Literal["enable_thinking", "thinking", "documents", "date_string"], Any] = {}


class ChatBody(Generating, Conversation):
    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True


class TokenizeBody(Body, Conversation):
    prompt: str | None = None
    messages: list[ChatMessage] = []
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: list[Count]


class WorkerBody(Body):
    """LLaVA's own, with its defaults."""

    prompt: str
    images: list[str] = []
    temperature: float = Field(default=1.0, ge=0, le=100)
    top_p: float = Field(default=1.0, ge=0, le=1)
    max_new_tokens: Count = 256
    stop: Stop = ""
