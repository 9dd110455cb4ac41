"""Answer one prompt, or chat in the terminal."""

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
)

EXAMPLES = """
snugfit run out "Why is the sky blue?"
snugfit run LLAVA --image cat.png --gpu-memory 7
"""


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", metavar="PROMPT", nargs="?", default=None, help="without it: a chat, or the text piped in")
    add("--image", action="append", metavar="FILE", help="a picture for the first message; may be repeated")
    add("--system", metavar="TEXT", help="a system message")
    add("--max-tokens", type=int, metavar="N", help="the longest answer (default: until the context is full)")
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: the model's own setting)")
    add("--top-p", type=float, metavar="P")
    add("--top-k", type=int, metavar="K")
    add("--repetition-penalty", type=float, metavar="R")
    add("--seed", type=int, metavar="N")
    add_allow_failed(parser)
    add_memory_arguments(parser)


def execute(options: dict[str, Any], as_json: bool) -> int:
    refuse_failed(options["model"], options)
    if not is_first_rank():
        load_model(options)  # it works for the first rank, and exits with it
    prompt = options.pop("prompt", None)
    if prompt is None and not sys.stdin.isatty():
        prompt = sys.stdin.read().strip()
    if prompt == "" or (prompt is None and as_json):
        raise InputError("There is no prompt. Give one after MODEL, or pipe it in.")
    messages = [{"role": "system", "content": options.pop("system")}] if "system" in options else []
    images = [{"type": "image", "image": file} for file in options.pop("image", [])]
    if missing := [part["image"] for part in images if not Path(part["image"]).is_file()]:
        raise InputError(f"--image {missing[0]}: no such file.")
    with load_model(options) as model:
        if prompt is None:
            _chat(model, messages, images, options)
        elif as_json:
            answer = model.chat([*messages, _user(prompt, images)], **options)
            more = {"kernels": model.kernels, "peak_memory_bytes": peak_memory()}
            print_json({key: getattr(answer, key) for key in _JSON_KEYS} | more)
        else:
            _answer(model, [*messages, _user(prompt, images)], options)
    return 0


def _user(text: str, images: list[dict[str, str]]) -> dict[str, Any]:
    return {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}


def _chat(
    model: "snugfit.Model", opening: list[dict[str, Any]], images: list[dict[str, str]], options: dict[str, Any]
) -> None:
    import readline  # noqa: F401  (gives input() line editing and history)

    say("Type a message. /clear forgets the conversation, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.")
    messages = opening
    while (line := _read_line()) != "/exit":
        if line == "/clear":
            messages = opening
        elif line:
            asked = [*messages, _user(line, images if messages is opening else [])]
            try:
                messages = [*asked, {"role": "assistant", "content": _answer(model, asked, options)}]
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


def _answer(model: "snugfit.Model", messages: list[dict[str, Any]], options: dict[str, Any]) -> str:
    with closing(model.stream(messages, **options)) as stream:
        try:
            while True:
                show(next(stream), end="")
        except StopIteration as end:
            answer = end.value
    show("")
    cut = ", cut at the limit" if answer.finish_reason == "length" else ""
    say(
        f"[{answer.completion_tokens} tokens at {answer.tokens_per_second:.1f} a second{cut}; "
        f"prompt of {answer.prompt_tokens} in {answer.prompt_seconds:.2f} s; {model.kernels} kernels]"
    )
    return answer.text
