"""Parses the command line, runs one command, and turns errors into messages and exit statuses."""

import argparse
import logging
import signal
import sys
from collections.abc import Sequence
from typing import Any

from snugfit.cli import bench, compress, convert, inspect, plan, run, serve, verify
from snugfit.cli.memory import with_lists_joined
from snugfit.cli.terminal import NoticeHandler, is_first_rank, print_json, say
from snugfit.errors import SnugfitError

_COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (compress, verify, inspect, convert, plan, run, serve, bench)
}
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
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
        prog="snugfit", description="Make an open language model fit your hardware, and prove that it still works."
    )
    parser.add_argument("--debug", action="store_true", help=argparse.SUPPRESS)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        # An option that is not given is left out, so that defaults live in the Python API alone.
        subparser = subparsers.add_parser(
            name,
            help=command.__doc__,
            description=command.__doc__,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        subparser.add_argument(
            "model",
            metavar="MODEL",
            nargs="?" if command is serve else None,
            default=None,
            help="a folder or a Hugging Face name",
        )
        command.add_arguments(subparser)
        if command in (compress, verify):
            subparser.add_argument("--device", help="auto (default), cpu, cuda or cuda:N")
        if command in (compress, verify, convert):
            subparser.add_argument("--trust-remote-code", action="store_true", help="run the model's own Python code")
        subparser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
        subparser.add_argument("--debug", action="store_true", help="show the traceback of an error")
    argv = with_lists_joined(map(_with_dashes, argv))
    if argv and argv[0] in subparsers.choices:  # lets a prompt follow the flags
        return vars(subparsers.choices[argv[0]].parse_intermixed_args(argv[1:])) | {"command": argv[0]}
    return vars(parser.parse_args(argv))


def _with_dashes(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") and " " not in flag else word
