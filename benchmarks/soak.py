"""Many clients at once, with long prompts, images, disconnects and bad requests, against a server that it starts."""

import argparse
import base64
import io
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from common import describe_machine, peak_of, print_table, serving

WEIGHTS = {"short": 50, "long": 5, "same start": 8, "image": 2, "schema": 5, "scores": 5, "leaves": 10, "bad": 15}
SCHEMA = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 9}}, "additionalProperties": False}


def image(rng: random.Random) -> dict:
    size = rng.choice([(640, 150), (100, 900), (4096, 1000)])
    Image.effect_mandelbrot(size, (-2, -1, rng.random(), 1), 9).save(data := io.BytesIO(), "PNG")
    return {"type": "image_url", "image_url": f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"}


def body_of(kind: str, text: str, rng: random.Random) -> dict:
    start = rng.randrange(len(text) - 6000)
    content: object = text[start : start + (6000 if kind == "long" else 100)]
    content = text[:3000] + content if kind == "same start" else content
    content = [image(rng), {"type": "text", "text": content}] if kind == "image" else content
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": rng.randrange(1, 60)}
    faults = [
        {"messages": [{"role": "user", "content": text}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "data:image/png;base64,AAAA"}]}]},
        {"temperature": "hot"},
        {"guided_json": {"type": "nothing"}},
        {"padding": "x" * 40 * 2**20 * (kind == "bad")},
    ]
    extras = {
        "schema": {"guided_json": SCHEMA},
        "scores": {"logprobs": True, "top_logprobs": 20, "prompt_logprobs": 5, "n": 2, "stream": False},
        "leaves": {"max_tokens": 2000, "ignore_eos": True},
        "bad": rng.choice(faults),
    }
    return body | {"stream": rng.random() < 0.5} | extras.get(kind, {})


def outcome(url: str, kind: str, body: dict, rng: random.Random) -> str:
    deadline = time.monotonic() + (patience := rng.uniform(0.1, 30) if kind == "leaves" else 3600)
    try:
        with requests.post(f"{url}/v1/chat/completions", json=body, stream=True, timeout=patience) as response:
            for line in response.iter_lines():
                if line.startswith(b'data: {"error"'):
                    return "error in the stream"
                if time.monotonic() > deadline:
                    return "left"
            return str(response.status_code)
    except requests.RequestException as error:
        return "left" if kind == "leaves" and time.monotonic() > deadline else type(error).__name__


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="one that takes images")
    parser.add_argument("--text", type=Path, required=True, help="JSONL of articles")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--minutes", type=float, default=10)
    args, flags = parser.parse_known_args()
    text = " ".join(json.loads(line)["text"] for line in args.text.read_text().splitlines())[:200_000]

    def client(seed: int) -> list[tuple[str, str]]:
        rng, results = random.Random(seed), []
        while time.monotonic() < end:
            (kind,) = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
            results.append((kind, outcome(url, kind, body_of(kind, text, rng), rng)))
        return results

    with serving(args.model, *flags) as (url, pid), ThreadPoolExecutor(args.clients) as pool:
        end = time.monotonic() + 60 * args.minutes
        counts = Counter(result for results in pool.map(client, range(args.clients)) for result in results)
        requests.post(f"{url}/v1/completions", json={"prompt": "a", "max_tokens": 1}).raise_for_status()
        families = text_string_to_metric_families(requests.get(f"{url}/metrics").text)
        metrics = {sample.name.removeprefix("vllm:"): sample.value for family in families for sample in family.samples}
        planned = next(d["total_bytes"] for d in requests.get(f"{url}/plan").json()["devices"] if d["name"] == "cpu")
        peak = peak_of(pid)
    print(f"{describe_machine()}. Peak {peak / 2**20:.0f} MiB of a planned {planned / 2**20:.0f}.")
    print_table(["kind", "outcome", "requests"], [[*key, count] for key, count in sorted(counts.items())])
    shown = [
        "kv_cache_usage_perc",
        "num_preemptions_total",
        "prefix_cache_hits_total",
        "prompt_tokens_total",
        "generation_tokens_total",
    ]
    print_table(shown, [[f"{metrics[name]:g}" for name in shown]])
    if peak > planned or metrics["kv_cache_usage_perc"] or any(result[0] not in "24l" for _, result in counts):
        raise SystemExit("The server failed a request, lost a page or passed its plan.")


if __name__ == "__main__":
    main()
