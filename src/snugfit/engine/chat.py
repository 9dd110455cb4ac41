"""A chat request, as the Python API and all the server's APIs give it, and its way to a prompt."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from snugfit.chat.answer_parser import AnswerStart
from snugfit.chat.probes import Tools
from snugfit.chat.tool_turns import with_parsed_arguments, with_tool_turns
from snugfit.chat.turns import normalized, with_alternating_roles, with_system_first, with_system_kept
from snugfit.data import Message
from snugfit.engine.grammar import Structure
from snugfit.model.chat_tokenizer import ChatTokenizer
from snugfit.model.images import ImageSource
from snugfit.utils.errors import InputError


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: Tools = field(default_factory=list)  # those that the model is told of
    must_call: bool = False
    parallel_tool_calls: bool = True
    structure: Structure | None = None  # of the answer's text
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        if self.must_call and not self.tools:
            raise InputError("tool_choice is required, and there are no tools.")
        if self.must_call and self.continue_final_message:
            raise InputError("A forced tool call cannot go with continue_final_message.")
        for tool in self.tools:
            function = tool["function"]
            if not isinstance(function.get("parameters") or {}, dict):
                raise InputError(f"The parameters of the tool {function['name']:.200} must be a JSON schema's object.")

    @cached_property
    def turns(self) -> list[Message]:
        return normalized(self.messages)

    @property
    def images(self) -> list[ImageSource]:
        images = []
        for turn in self.turns:
            if isinstance(turn["content"], list):
                images += [part.get("image") for part in turn["content"] if part.get("type") == "image"]
        return images


def chosen_tools(tools: Tools, mode: Literal["none", "auto", "required"], names: list[str] | None = None) -> Tools:
    """The tools that tool_choice leaves."""
    if mode == "none":
        return []
    if names is None:
        return tools
    by_name = {tool["function"]["name"]: tool for tool in tools}
    for name in names:
        if name not in by_name:
            raise InputError(f"tool_choice names {name:.200}, which is not among the tools.")
    return [by_name[name] for name in names]


def render_chat(chat: Chat, tokenizer: ChatTokenizer) -> str:
    control_tokens = tokenizer.control_tokens
    template = tokenizer.template
    support = template.support
    turns = with_parsed_arguments(chat.turns, support)
    turns = [control_tokens.escape_turn(turn) for turn in turns]
    turns = with_system_first(turns, support)
    turns, tools = with_tool_turns(turns, control_tokens.escape(chat.tools), template)
    turns = with_system_kept(turns, support)
    turns = with_alternating_roles(turns, support)

    reserved = chat.chat_template_kwargs.keys() & tokenizer.reserved_variables
    if reserved:
        raise InputError(f"chat_template_kwargs cannot have {min(reserved)}, which is no variable of a template.")
    variables = template.efforts.variables(chat.reasoning_effort) if chat.reasoning_effort else {}
    variables |= control_tokens.escape(chat.chat_template_kwargs)
    if tools:
        variables["tools"] = tools
    if chat.continue_final_message:
        return tokenizer.render(turns, add_generation_prompt=False, continue_final_message=True, **variables)
    return tokenizer.render(turns, chat.add_generation_prompt, **variables)


def answer_start(chat: Chat, text: str, tokenizer: ChatTokenizer) -> AnswerStart:
    """`text` is the rendered chat, which may have opened a thought, or closed one."""
    reasoning = tokenizer.template.answer_format.reasoning
    if not reasoning:
        return AnswerStart(may_reason=False, continues_text=chat.continue_final_message)
    if chat.continue_final_message:
        content = chat.turns[-1]["content"]
        own_text = text[-len(str(content)) - len(reasoning.open) - 2 :]
        return AnswerStart(reasoning.is_open_in(own_text), may_reason=False, continues_text=True)
    text = text.rstrip()
    return AnswerStart(text.endswith(reasoning.open.strip()), may_reason=not text.endswith(reasoning.close.strip()))
