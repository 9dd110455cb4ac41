"""snugfit's server beside llama.cpp's, in alternating rounds with the same threads."""

import argparse
import socket
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch

from client import Timing, throughput, time_completion
from common import describe_machine, median_and_range, print_table, serving
from snugfit.kernels.peaks import memory_bandwidth

STREAMS = 16
SHORT_PROMPT_TOKENS = 4
ANSWER_TOKENS = 33

Speeds = dict[str, list[float]]  # for each column of the table, the tokens a second of each round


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


def make_servers(args: argparse.Namespace) -> dict[str, AbstractContextManager[tuple[str, int]]]:
    """The servers of one round, by name. Each starts when its context is entered."""
    context = max(1024, args.prompt_tokens + 128)
    servers = {"snugfit": serving(args.model, "--max-model-len", str(context), "--speculate", "0")}
    batching = f"-np {STREAMS} --cache-ram 0"
    if args.llama_server:
        for flags in args.llama_flags:
            server = llama_server(args.llama_server, args.gguf, context, f"{batching} --kv-unified {flags}")
            servers[f"llama.cpp `{flags}`"] = server
    if args.ik_server:  # it divides its context among the streams
        servers["ik_llama.cpp `-rtr`"] = llama_server(args.ik_server, args.gguf, context * STREAMS, f"{batching} -rtr")
    return servers


def decode_speed(timing: Timing) -> float:
    return (ANSWER_TOKENS - 1) / (timing.last_token - timing.first_token)


def measure_round(url: str, prompt_tokens: int, only_long: bool) -> dict[str, float]:
    time_completion(url, SHORT_PROMPT_TOKENS, answer_tokens=2)  # warms the server up
    short_speeds = {}
    if not only_long:  # these come first, so that no server has a long prompt in its KV cache
        short_speeds["decode"] = decode_speed(time_completion(url, SHORT_PROMPT_TOKENS, ANSWER_TOKENS))
        short_speeds[f"{STREAMS} streams"] = throughput(url, STREAMS, SHORT_PROMPT_TOKENS, ANSWER_TOKENS)
    timing = time_completion(url, prompt_tokens, ANSWER_TOKENS)
    long_speeds = {
        f"prefill of {prompt_tokens}": prompt_tokens / (timing.first_token - timing.sent),
        "decode after it": decode_speed(timing),
    }
    return long_speeds | short_speeds


def ratio_cells(snugfit_speeds: Speeds, peer_speeds: list[Speeds]) -> list[str]:
    """For each column, snugfit's median over that of the peer's fastest setting."""
    cells = []
    for column, values in snugfit_speeds.items():
        fastest = max(statistics.median(speeds[column]) for speeds in peer_speeds)
        cells.append(f"{statistics.median(values) / fastest:.2f}")
    return cells


def print_speeds(speeds_by_server: dict[str, Speeds]) -> None:
    rows = []
    for name, speeds in speeds_by_server.items():
        cells = [median_and_range(values) for values in speeds.values()]
        rows.append([name, *cells])
    snugfit_speeds = speeds_by_server["snugfit"]
    for peer in ("llama.cpp", "ik_llama.cpp"):
        peer_speeds = [speeds for name, speeds in speeds_by_server.items() if name.startswith(peer)]
        if peer_speeds:
            rows.append([f"ratio to {peer} at its fastest", *ratio_cells(snugfit_speeds, peer_speeds)])
    print_table(["", *snugfit_speeds], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file for all the servers, or a W4A16 checkpoint with groups of 32")
    parser.add_argument("--gguf", type=Path, help="for a checkpoint, the same model as Q4_0")
    parser.add_argument("--llama-server", type=Path, help="built for this CPU")
    parser.add_argument("--ik-server", type=Path, help="ik_llama.cpp's, built for this CPU")
    parser.add_argument(
        "--settings", dest="llama_flags", nargs="+", default=["-fa on", "-fa off"], help="llama.cpp's flags, each timed"
    )
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--only-long", action="store_true", help="only the prompt, and decoding after it")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not (args.llama_server or args.ik_server):
        parser.error("give --llama-server, --ik-server or both")
    if args.gguf is None:
        if not args.model.endswith(".gguf"):
            parser.error("give --gguf, or a GGUF file as the model")
        args.gguf = Path(args.model)

    speeds_by_server: dict[str, Speeds] = {}
    bandwidths = []
    for _ in range(args.rounds):
        for name, server in make_servers(args).items():
            with server as (url, _):
                round_speeds = measure_round(url, args.prompt_tokens, args.only_long)
            bandwidths.append(memory_bandwidth(torch.device("cpu")) / 1e9)
            speeds = speeds_by_server.setdefault(name, {})
            for column, speed in round_speeds.items():
                speeds.setdefault(column, []).append(speed)
    print(f"{describe_machine()}. Tokens a second: the median of {args.rounds} rounds, and their range.")
    print_speeds(speeds_by_server)
    print(f"The memory's bandwidth between the runs, in GB/s: {median_and_range(bandwidths)}.")


if __name__ == "__main__":
    main()
