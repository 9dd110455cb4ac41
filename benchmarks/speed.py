"""snugfit's server beside llama.cpp's, with the same threads. They stay loaded, and take turns for each measurement."""

import argparse
import socket
import statistics
import subprocess
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch

from client import Timing, throughput, time_completion
from common import describe_machine, median_and_range, print_table, serving
from snugfit.kernels.peaks import memory_bandwidth

STREAMS = 16
SHORT_PROMPT_TOKENS = 4
ANSWER_TOKENS = 33

Speeds = dict[str, list[float]]  # for each column of the table, the tokens a second of each round
Measure = Callable[[str], dict[str, float]]  # from a server's URL to the speed for some columns


def is_healthy(url: str) -> bool:
    try:
        with urllib.request.urlopen(f"{url}/health"):
            return True
    except OSError:
        return False


@contextmanager
def llama_server(program: Path, gguf: Path, context: int, flags: str = "") -> Iterator[tuple[str, int]]:
    """Runs llama.cpp's server on a free loopback port, and yields its URL and process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [program, "-m", gguf, "--host", "127.0.0.1", "--port", port, "-t", torch.get_num_threads(), "-c", context]
    command += flags.split()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not is_healthy(url):
                time.sleep(0.2)
            yield url, server.pid
        finally:
            server.terminate()


def start_peers(args: argparse.Namespace, streams: int, exit_stack: ExitStack) -> dict[str, str]:
    """Their URLs by name. llama.cpp slows with what its other slots hold, so it gets only as many as are used."""
    urls = {}
    for flags in args.llama_flags:
        all_flags = f"-np {streams} --cache-ram 0 --kv-unified {flags}"
        server = llama_server(args.llama_server, args.gguf, args.context, all_flags)
        urls[f"llama.cpp `{flags}`"], _ = exit_stack.enter_context(server)
    return urls


def decode_speed(timing: Timing) -> float:
    return (ANSWER_TOKENS - 1) / (timing.last_token - timing.first_token)


def long_prompt(prompt_tokens: int, url: str) -> dict[str, float]:
    timing = time_completion(url, prompt_tokens, ANSWER_TOKENS)
    return {
        f"prefill of {prompt_tokens}": prompt_tokens / (timing.first_token - timing.sent),
        "decode after it": decode_speed(timing),
    }


def short_prompt(url: str) -> dict[str, float]:
    return {"decode": decode_speed(time_completion(url, SHORT_PROMPT_TOKENS, ANSWER_TOKENS))}


def many_streams(url: str) -> dict[str, float]:
    return {f"{STREAMS} streams": throughput(url, STREAMS, SHORT_PROMPT_TOKENS, ANSWER_TOKENS)}


def take_turns(urls: dict[str, str], measure: Measure, rounds: int, speeds_by_server: dict[str, Speeds]) -> None:
    for url in urls.values():
        time_completion(url, SHORT_PROMPT_TOKENS, answer_tokens=2)  # warms the server up
    for _ in range(rounds):
        for name, url in urls.items():
            for column, speed in measure(url).items():
                speeds_by_server[name].setdefault(column, []).append(speed)


def ratio_cells(snugfit_speeds: Speeds, peer_speeds: list[Speeds]) -> list[str]:
    """For each column, the median of the rounds' ratios to the peer's fastest setting."""
    cells = []
    for column, values in snugfit_speeds.items():
        fastest = max((speeds[column] for speeds in peer_speeds), key=statistics.median)
        ratios = [ours / theirs for ours, theirs in zip(values, fastest, strict=True)]
        cells.append(f"{statistics.median(ratios):.2f}")
    return cells


def print_speeds(speeds_by_server: dict[str, Speeds]) -> None:
    rows = []
    for name, speeds in speeds_by_server.items():
        cells = [median_and_range(values) for values in speeds.values()]
        rows.append([name, *cells])
    snugfit_speeds = speeds_by_server["snugfit"]
    peer_speeds = [speeds for name, speeds in speeds_by_server.items() if name != "snugfit"]
    rows.append(["ratio to llama.cpp at its fastest", *ratio_cells(snugfit_speeds, peer_speeds)])
    print_table(["", *snugfit_speeds], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file for all the servers, or a W4A16 checkpoint with groups of 32")
    parser.add_argument("--gguf", type=Path, help="for a checkpoint, the same model as Q4_0")
    parser.add_argument("--llama-server", type=Path, required=True, help="built for this CPU")
    parser.add_argument(
        "--settings", dest="llama_flags", nargs="+", default=["-fa on", "-fa off"], help="llama.cpp's flags, each timed"
    )
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--only-long", action="store_true", help="only the prompt, and decoding after it")
    parser.add_argument("--rounds", type=int, default=5, help="decoding after a short prompt gets three times as many")
    args = parser.parse_args()
    args.context = max(1024, args.prompt_tokens + 128)
    if args.gguf is None:
        if not args.model.endswith(".gguf"):
            parser.error("give --gguf, or a GGUF file as the model")
        args.gguf = Path(args.model)

    speeds_by_server: dict[str, Speeds] = defaultdict(dict)
    bandwidths = []
    with serving(args.model, "--max-model-len", str(args.context), "--speculate", "0") as (url, _):
        with ExitStack() as peers:
            urls = {"snugfit": url} | start_peers(args, streams=1, exit_stack=peers)
            take_turns(urls, partial(long_prompt, args.prompt_tokens), args.rounds, speeds_by_server)
            for _ in range(args.rounds):
                bandwidths.append(memory_bandwidth(torch.device("cpu")) / 1e9)
                if not args.only_long:
                    take_turns(urls, short_prompt, 3, speeds_by_server)
        if not args.only_long:
            with ExitStack() as peers:
                urls = {"snugfit": url} | start_peers(args, STREAMS, peers)
                take_turns(urls, many_streams, args.rounds, speeds_by_server)
    print(f"{describe_machine()}. Tokens a second: the median of {args.rounds} rounds, and their range.")
    print_speeds(speeds_by_server)
    print(f"The memory's bandwidth between the rounds of decoding, in GB/s: {median_and_range(bandwidths)}.")


if __name__ == "__main__":
    main()
