"""Parses the command line, runs one command, and turns errors into messages and exit statuses."""

import argparse
import gc
import io
import logging
import signal
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

import shtab

import snugfit
from snugfit.checkpoint.locate import references
from snugfit.checkpoint.reference import reference
from snugfit.cli import bench, compress, convert, eval, inspect, plan, run, serve, verify
from snugfit.cli.memory import with_lists_joined
from snugfit.cli.terminal import NoticeHandler, is_first_rank, print_json, say, show
from snugfit.utils.errors import SnugfitError

# Each module has a docstring for its help, EXAMPLES, add_arguments and execute.
_COMMANDS = {
    "compress": compress,
    "verify": verify,
    "inspect": inspect,
    "convert": convert,
    "plan": plan,
    "run": run,
    "serve": serve,
    "eval": eval,
    "bench": bench,
}
_PATH_METAVARS = ("MODEL", "OUT", "ORIGINAL", "SOURCE", "FILE", "FOLDER")
_MODEL_HELP = "a folder, a .gguf file, or a Hugging Face name such as owner/name or owner/name:Q4_K_M"
_FULL_COLLECTION_INTERVAL = 200  # younger collections between two full ones; Python has 10
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks a character must not cost a run its result
        sys.stdout.reconfigure(errors="replace")
    # Importing torch and transformers would start a dozen full collections, which take seconds and free nothing.
    gc.set_threshold(*gc.get_threshold()[:2], _FULL_COLLECTION_INTERVAL)
    options = _parse(sys.argv[1:] if argv is None else argv)
    command = _COMMANDS[options.pop("command")]
    debug = options.pop("debug", False)
    as_json = options.pop("json", False) and is_first_rank()
    logger = logging.getLogger("snugfit")
    logger.handlers = [NoticeHandler() if is_first_rank() else logging.NullHandler()]
    logger.propagate = False
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a stopped run cleans up after itself
    try:
        _name_models(options)
        return command.execute(options, as_json)
    except KeyboardInterrupt:
        say("Interrupted.")
        return _INTERRUPTED
    except Exception as error:
        if debug:
            raise
        _report(error, as_json)
        return _exit_status(error)


def _name_models(options: dict[str, Any]) -> None:
    """Gives --revision and --base-model to the names that they speak of."""
    revision = options.pop("revision", None)
    base_model = options.pop("base_model", None)
    for key in ("model", "named_model"):  # serve has both
        if isinstance(options.get(key), list):
            options[key] = references(options[key], revision, base_model)
        elif options.get(key):
            options[key] = reference(options[key], revision, base_model)


def _report(error: Exception, as_json: bool) -> None:
    if isinstance(error, SnugfitError | OSError):
        message = str(error)
    else:
        message = f"{type(error).__name__}: {error}\nRun again with --debug for the traceback."
    say(f"error: {message}")
    if as_json:
        print_json({"error": message})


def _exit_status(error: Exception) -> int:
    if isinstance(error, SnugfitError):
        return error.exit_status
    return 2 if isinstance(error, OSError) else 1


def _parse(argv: Sequence[str]) -> dict[str, Any]:
    """The options that were given, and the name of the command under "command"."""
    parser = argparse.ArgumentParser(
        prog="snugfit",
        description="Make an open language model fit your hardware, and prove that it still works.",
        epilog="`snugfit COMMAND --help` has each one's options and examples.",
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="print it and exit")
    shtab.add_argument_to(parser, help="print a script for tab completion")
    parser.add_argument("--debug", action="store_true", help=argparse.SUPPRESS)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        _add_command(subparsers, name, command)

    words = _normalized(argv)
    if not words or words[0] not in _COMMANDS:
        parser.parse_args(words)  # it prints the help, the version or an error, and exits
    name, *arguments = words
    # Only the command's own parser lets a prompt follow the flags.
    options = subparsers.choices[name].parse_intermixed_args(arguments)
    return vars(options) | {"command": name}


def _normalized(argv: Sequence[str]) -> list[str]:
    """Rewrites the spellings that argparse would not take. Words after `--` stay as they are."""
    end = argv.index("--") if "--" in argv else len(argv)
    words = with_lists_joined(_with_dashes(word) for word in argv[:end])
    words.extend(argv[end:])
    if words and words[0] == "--debug":  # move it behind the command
        words.insert(1, words.pop(0))
    return words


def _add_command(subparsers: Any, name: str, command: Any) -> None:
    parser = subparsers.add_parser(
        name,
        help=command.__doc__,
        description=command.__doc__,
        epilog="examples:" + textwrap.indent(command.EXAMPLES, "  "),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,  # so that defaults live in the Python API alone
        allow_abbrev=False,
    )
    nargs = {serve: "?", eval: "+"}.get(command)  # serve also has --model, and eval compares several
    parser.add_argument("model", metavar="MODEL", nargs=nargs, default=None, help=_MODEL_HELP)
    parser.add_argument("--revision", help="of a Hugging Face name: a branch, a tag or a commit")
    parser.add_argument("--base-model", metavar="MODEL", help="for an adapter, in place of the base that it names")
    command.add_arguments(parser)
    if command in (compress, verify, eval):
        parser.add_argument("--data-column", metavar="NAME", help="of --data: the text or chat, or PROMPT,REPLY")
    if command in (compress, verify):
        parser.add_argument("--device", help="auto (default), cpu, cuda or cuda:N")
    if command in (compress, verify, convert):
        parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own Python code")
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")
    for action in parser._actions:
        if action.metavar in _PATH_METAVARS:
            action.complete = shtab.FILE


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        show(f"snugfit {snugfit.__version__}")
        parser.exit()


def _with_dashes(word: str) -> str:
    """Turns --max_tokens into --max-tokens. A word with a space in it is a prompt, and no flag."""
    flag, equals, value = word.partition("=")
    if not flag.startswith("--") or " " in flag:
        return word
    return flag.replace("_", "-") + equals + value
