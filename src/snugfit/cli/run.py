"""Answer one prompt, or chat in the terminal."""

import json
import sys
from argparse import ArgumentParser
from contextlib import closing
from pathlib import Path
from typing import Any

import snugfit
from snugfit.cli.failed import add_allow_failed, refuse_failed
from snugfit.cli.memory import add_memory_arguments, load_model
from snugfit.cli.terminal import is_first_rank, print_json, say, show
from snugfit.utils.errors import InputError
from snugfit.utils.machine import peak_memory

_JSON_KEYS = (
    "text",
    "token_ids",
    "prompt_tokens",
    "completion_tokens",
    "tokens_per_second",
    "prompt_seconds",
    "finish_reason",
    "reasoning",
    "tool_calls",
)

EXAMPLES = """
snugfit run out "Why is the sky blue?"
snugfit run LLAVA --image cat.png --gpu-memory 7
"""


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", metavar="PROMPT", nargs="?", default=None, help="without it: a chat, or the text piped in")
    add("--image", action="append", metavar="FILE", help="an image for the first message; may be repeated")
    add("--system", metavar="TEXT", help="a system message")
    add("--max-tokens", type=int, metavar="N", help="the longest answer (default: until the context is full)")
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: the model's own setting)")
    add("--top-p", type=float, metavar="P")
    add("--top-k", type=int, metavar="K")
    add("--repetition-penalty", type=float, metavar="R")
    add("--seed", type=int, metavar="N")
    add("--stop", action="append", metavar="TEXT", help="a text that ends the answer; may be repeated")
    add("--schema", metavar="FILE", help="a JSON schema that the answer must follow")
    add("--tools", metavar="FILE", help="a JSON list of tools, as in OpenAI's API; their calls are printed, not run")
    add("--tool-choice", metavar="CHOICE", help="auto, none, required, or a tool's name")
    add("--reasoning-effort", metavar="LEVEL", help="none, minimal, low, medium, high, xhigh or max")
    add("--thinking-token-budget", type=int, metavar="N", help="the most tokens of reasoning")
    add_allow_failed(parser)
    add_memory_arguments(parser)


def execute(options: dict[str, Any], as_json: bool) -> int:
    refuse_failed(options["model"], options)
    if not is_first_rank():
        load_model(options)  # it runs the worker loop, and exits with the first rank
    prompt = _take_prompt(options, as_json)
    system_messages = []
    if "system" in options:
        system_messages.append({"role": "system", "content": options.pop("system")})
    images = _take_images(options)
    for flag in ("schema", "tools"):
        if flag in options:
            options[flag] = _read_json(flag, options[flag])

    # Once the model is loaded, only the chat's options are left.
    with load_model(options) as model:
        if prompt is None:
            _chat(model, system_messages, images, options)
            return 0
        messages = [*system_messages, _user_message(prompt, images)]
        if as_json:
            _print_answer_as_json(model, messages, options)
        else:
            _stream_answer(model, messages, options)
    return 0


def _take_prompt(options: dict[str, Any], as_json: bool) -> str | None:
    """The prompt from the command line or from a pipe, or None for a chat."""
    prompt = options.pop("prompt", None)
    if prompt is None and not sys.stdin.isatty():
        prompt = sys.stdin.read().strip()
    if prompt == "" or (prompt is None and as_json):
        raise InputError("There is no prompt. Give one after MODEL, or pipe it in.")
    return prompt


def _take_images(options: dict[str, Any]) -> list[dict[str, str]]:
    """The files of --image, as parts of a message."""
    files = options.pop("image", [])
    for file in files:
        if not Path(file).is_file():
            raise InputError(f"--image {file}: no such file.")
    return [{"type": "image", "image": file} for file in files]


def _read_json(flag: str, file: str) -> Any:
    try:
        value = json.loads(Path(file).expanduser().read_bytes())
    except OSError as error:
        raise InputError(f"--{flag} {file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"--{flag} {file} is not valid JSON in UTF-8 or UTF-16: {error}.") from None
    if not isinstance(value, dict | list):
        raise InputError(f"--{flag} {file} holds no JSON object or list.")
    return value


def _user_message(text: str, images: list[dict[str, str]]) -> dict[str, Any]:
    if not images:
        return {"role": "user", "content": text}
    return {"role": "user", "content": [*images, {"type": "text", "text": text}]}


def _chat(
    model: "snugfit.Model",
    system_messages: list[dict[str, Any]],
    images: list[dict[str, str]],
    sampling: dict[str, Any],
) -> None:
    import readline  # noqa: F401  (gives input() line editing and history)

    say("Type a message. /clear forgets the conversation, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.")
    history: list[dict[str, Any]] = []
    for line in iter(_read_line, "/exit"):
        if line == "/clear":
            history = []
        elif line:
            question = _user_message(line, [] if history else images)  # images go with the first message
            try:
                answer = _stream_answer(model, [*system_messages, *history, question], sampling)
                history += [question, answer.message]
            except KeyboardInterrupt:
                say("\nStopped. That turn is forgotten.")
            except InputError as error:
                say(f"error: {error} /clear starts afresh.")


def _read_line() -> str:
    try:
        return input("> ").strip()
    except EOFError:
        show("")
        return "/exit"


def _print_answer_as_json(model: "snugfit.Model", messages: list[dict[str, Any]], sampling: dict[str, Any]) -> None:
    answer = model.chat(messages, **sampling)
    result = {key: getattr(answer, key) for key in _JSON_KEYS}
    result["kernels"] = model.kernels
    result["peak_memory_bytes"] = peak_memory()
    print_json(result)


def _stream_answer(model: "snugfit.Model", messages: list[dict[str, Any]], sampling: dict[str, Any]) -> Any:
    """Prints the answer as it is generated and then its speed, and returns it. Reasoning goes to stderr."""
    is_reasoning = False

    def show_reasoning(piece: str) -> None:
        nonlocal is_reasoning
        is_reasoning = True
        say(piece, end="")

    with closing(model.stream(messages, on_reasoning=show_reasoning, **sampling)) as stream:
        try:
            while True:
                piece = next(stream)
                if is_reasoning:
                    say("\n")
                    is_reasoning = False
                show(piece, end="")
        except StopIteration as end:  # the generator returns the whole Answer
            answer = end.value
    if answer.text or not answer.tool_calls:
        show("")
    for call in answer.tool_calls:
        show(json.dumps(call["function"], ensure_ascii=False))
    truncation = ", cut at the limit" if answer.finish_reason == "length" else ""
    say(
        f"[{answer.completion_tokens} tokens at {answer.tokens_per_second:.1f} a second{truncation}; "
        f"prompt of {answer.prompt_tokens} in {answer.prompt_seconds:.2f} s; {model.kernels} kernels]"
    )
    return answer
