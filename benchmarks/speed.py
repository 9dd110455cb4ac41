"""snugfit's server beside llama.cpp's, in alternating rounds with the same threads."""

import argparse
import socket
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from client import stream, streams
from common import describe_machine, print_table, serving, with_range

STREAMS, SHORT_PROMPT, ANSWER_TOKENS = 16, 4, 33


@contextmanager
def llama_server(program: Path, gguf: Path, context: int, flags: str) -> Iterator[tuple[str, int]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "-m", gguf, "--host", "127.0.0.1", "--port", port, "-t", torch.get_num_threads(), "-c", context]
    command += ["-np", STREAMS, "--cache-ram", 0, *flags.split()]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}", server.pid
        finally:
            server.terminate()


def speeds(url: str, prompt_tokens: int, only_long: bool) -> dict[str, float]:
    found = {}
    if not only_long:  # first, so that neither has a long prompt in its cache
        _, first, last = stream(url, SHORT_PROMPT, ANSWER_TOKENS)
        found = {
            "decode": (ANSWER_TOKENS - 1) / (last - first),
            f"{STREAMS} streams": streams(url, STREAMS, SHORT_PROMPT, ANSWER_TOKENS),
        }
    sent, first, last = stream(url, prompt_tokens, ANSWER_TOKENS)
    return {
        f"prompt of {prompt_tokens}": prompt_tokens / (first - sent),
        "decode after it": (ANSWER_TOKENS - 1) / (last - first),
    } | found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a W4A16 checkpoint with groups of 32")
    parser.add_argument("--gguf", type=Path, required=True, help="the same model as Q4_0")
    parser.add_argument("--llama-server", type=Path, help="built for this CPU")
    parser.add_argument("--ik-server", type=Path, help="ik_llama.cpp's, built for this CPU")
    parser.add_argument("--settings", nargs="+", default=["-fa on", "-fa off"], help="of llama.cpp, each timed")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--only-long", action="store_true", help="only the prompt, and decoding after it")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not (args.llama_server or args.ik_server):
        parser.error("give --llama-server, --ik-server or both")

    context = max(1024, args.prompt_tokens + 128)
    rounds: dict[str, list[dict[str, float]]] = {}
    for _ in range(args.rounds):
        servers = {"snugfit": serving(args.model, "--max-model-len", str(context))}
        servers |= {
            f"llama.cpp `{flags}`": llama_server(args.llama_server, args.gguf, context, f"--kv-unified {flags}")
            for flags in args.settings
            if args.llama_server
        }
        if args.ik_server:  # it gives each stream its own share of the context
            servers["ik_llama.cpp `-rtr`"] = llama_server(args.ik_server, args.gguf, context * STREAMS, "-rtr")
        for name, server in servers.items():
            with server as (url, _):
                stream(url, SHORT_PROMPT, 2)
                rounds.setdefault(name, []).append(speeds(url, args.prompt_tokens, args.only_long))

    measures = list(rounds["snugfit"][0])
    columns = {name: [[one[measure] for one in own] for measure in measures] for name, own in rounds.items()}
    medians = {name: list(map(statistics.median, own)) for name, own in columns.items()}
    rows = [[name, *map(with_range, own)] for name, own in columns.items()]
    for peer in ("llama.cpp", "ik_llama.cpp"):
        if theirs := [own for name, own in medians.items() if name.startswith(peer)]:
            pairs = zip(medians["snugfit"], *theirs, strict=True)
            rows.append([f"ratio to {peer} at its fastest", *(f"{own / max(others):.2f}" for own, *others in pairs)])
    print(f"{describe_machine()}. Tokens a second: the median of {args.rounds} rounds, and their range.")
    print_table(["", *measures], rows)


if __name__ == "__main__":
    main()
