"""Parses the command line, runs one command, and turns errors into messages and exit statuses."""

import argparse
import io
import logging
import signal
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

import shtab

import snugfit
from snugfit.cli import bench, compress, convert, eval, inspect, plan, run, serve, verify
from snugfit.cli.memory import with_lists_joined
from snugfit.cli.terminal import NoticeHandler, is_first_rank, print_json, say, show
from snugfit.utils.errors import SnugfitError

_COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (compress, verify, inspect, convert, plan, run, serve, eval, bench)
}
_PATHS = ("MODEL", "OUT", "ORIGINAL", "SOURCE", "FILE", "FOLDER")
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks a character must not cost a run its result
        sys.stdout.reconfigure(errors="replace")
    options = _parse(sys.argv[1:] if argv is None else argv)
    command, debug, as_json = _COMMANDS[options.pop("command")], options.pop("debug", False), options.pop("json", False)
    logging.getLogger("snugfit").handlers = [NoticeHandler()]
    logging.getLogger("snugfit").propagate = False
    if not is_first_rank():
        as_json = False
        logging.getLogger("snugfit").handlers = [logging.NullHandler()]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a stopped run cleans up after itself
    try:
        return command.execute(options, as_json)
    except KeyboardInterrupt:
        say("Interrupted.")
        return _INTERRUPTED
    except Exception as error:
        if debug:
            raise
        message = str(error)
        if not isinstance(error, SnugfitError | OSError):
            message = f"{type(error).__name__}: {error}\nRun again with --debug for the traceback."
        say(f"error: {message}")
        if as_json:
            print_json({"error": message})
        return error.exit_status if isinstance(error, SnugfitError) else 2 if isinstance(error, OSError) else 1


def _parse(argv: Sequence[str]) -> dict[str, Any]:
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
    end = argv.index("--") if "--" in argv else len(argv)
    words = [*with_lists_joined(map(_with_dashes, argv[:end])), *argv[end:]]
    if words[:1] == ["--debug"]:
        words[:2] = reversed(words[:2])
    if not words or words[0] not in _COMMANDS:
        parser.parse_args(words)  # it answers or refuses, and exits
    # The command's own parser lets a prompt follow the flags.
    return vars(subparsers.choices[words[0]].parse_intermixed_args(words[1:])) | {"command": words[0]}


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
    count = {serve: "?", eval: "+"}.get(command)
    parser.add_argument("model", metavar="MODEL", nargs=count, default=None, help="a folder or a Hugging Face name")
    command.add_arguments(parser)
    if command in (compress, verify, eval):
        parser.add_argument("--data-column", metavar="NAME", help="of --data: the text or chat, or PROMPT,REPLY")
    if command in (compress, verify):
        parser.add_argument("--device", help="auto (default), cpu, cuda or cuda:N")
    if command in (compress, verify, convert):
        parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own Python code")
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")
    for action in (action for action in parser._actions if action.metavar in _PATHS):
        action.complete = shtab.FILE


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        show(f"snugfit {snugfit.__version__}")
        parser.exit()


def _with_dashes(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") and " " not in flag else word
