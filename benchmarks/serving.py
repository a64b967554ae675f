"""A student and its teacher behind vLLM's HTTP server, with random weights.

    python benchmarks/serving.py 8b tokens --out serving.jsonl -- --kv-cache-memory-bytes 30G
    python benchmarks/serving.py 8b teacher --out serving.jsonl -- --kv-cache-memory-bytes 30G --kv-cache-dtype fp8
    python benchmarks/serving.py 8b tokens --workloads held --requests 32 --out serving.jsonl

A workload that is a length gives the rate at which sequences of it are answered together, once their prompts are read.
Three more are whole requests, from `vllm bench serve`. In `held`, more clients than fit keep the server busy, and some
hang up early. What follows `--` goes to `vllm serve`.
"""

import argparse
import contextlib
import itertools
import json
import math
import random
import re
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from importlib.metadata import version
from pathlib import Path

import psutil
import requests
from rows import append_row
from shapes import DEVICE, SHAPES, saved_config
from vllm.benchmarks import serve as bench_serve
from vllm.third_party import pynvml
from vllm.utils.argparse_utils import FlexibleArgumentParser

from hf_hybrid_gdn.utils.capacity import device_name

VLLM = sys.executable, "-m", "vllm.entrypoints.cli.main"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# As shares of the longest sequence: a prompt's own part, the shared prefix, the answer, and how far they vary.
WORKLOADS = {
    "long prompts": (0.9, 0, 1 / 64, 0),
    "shared prefix": (1 / 32, 0.75, 1 / 128, 0),
    "mixed lengths": (0.25, 0, 1 / 64, 0.9),
}
# For each length, the most sequences. Long ones are as many as fit.
LENGTHS = {"1024": 96, "2048": 96, "8192": 256, "32768": 128}
# Room for the timed steps, and for the first sequences to go on answering while the last prompts are read.
SHORT_ANSWER, LONG_ANSWER = 384, 1280
# Every sequence of a student closes one block in so many.
TIMED_STEPS = 128
POLLING_SECONDS, CALM_STEPS = 0.05, 8
STEPS = "iteration_tokens_total_count"
FIGURES = ("completed", "failed", "median_ttft_ms", "p99_ttft_ms", "output_throughput", "total_token_throughput")
HANGING_UP, SHARING_A_PREFIX = 0.2, 0.3


@contextlib.contextmanager
def server(folder, arguments):
    """Its address and its process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    command = [*VLLM, "serve", folder, "--host", "127.0.0.1", "--port", port, "--tokenizer", TOKENIZER]
    command += ["--load-format", "dummy", "--dtype", "bfloat16", "--max-model-len", str(arguments.length)]
    with subprocess.Popen([*command, *arguments.options]) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(requests.ConnectionError):
                    requests.get(f"http://127.0.0.1:{port}/health").raise_for_status()
                    break
                time.sleep(1)
            else:
                raise SystemExit("The server stopped.")
            yield f"http://127.0.0.1:{port}", psutil.Process(process.pid)
        finally:
            process.terminate()


def bench(address, folder, workload, arguments):
    *shares, spread = WORKLOADS[workload]
    own, prefix, answer = (int(share * arguments.length) for share in shares)
    options = {"base-url": address, "model": folder, "tokenizer": TOKENIZER, "num-prompts": arguments.requests}
    options |= {"random-input-len": own, "random-prefix-len": prefix, "random-output-len": answer}
    # Each has a seed of its own, or its prompts would open as those of the last did, and be found in the cache.
    options |= {"random-range-ratio": spread, "temperature": 0, "seed": list(WORKLOADS).index(workload)}
    parser = FlexibleArgumentParser()
    bench_serve.add_cli_args(parser)
    figures = bench_serve.main(parser.parse_args(["--ignore-eos", *(f"--{k}={v}" for k, v in options.items())]))
    return {name: round(figures[name], 1) for name in FIGURES}


def metrics(address):
    """vLLM's counters and gauges, without their labels."""
    lines = re.findall(r"^vllm:(\w+)\{.*\} (\S+)$", requests.get(f"{address}/metrics").text, re.MULTILINE)
    return {name: float(value) for name, value in lines}


def await_answers(address, before):
    """Until every sequence that has found room is answering. `before` are the metrics from before they were sent."""
    first_tokens, calm_since = "time_to_first_token_seconds_count", before
    while True:
        time.sleep(POLLING_SECONDS)
        now = metrics(address)
        started = now[first_tokens] - before[first_tokens]
        if started < max(now["num_requests_running"], 1) or now[first_tokens] > calm_since[first_tokens]:
            calm_since = now
        elif now[STEPS] - calm_since[STEPS] > CALM_STEPS:
            return


def decoding_rate(address):
    start, before = time.perf_counter(), metrics(address)
    counted = Counter()
    while counted[STEPS] < TIMED_STEPS:
        time.sleep(POLLING_SECONDS)
        seconds, now = time.perf_counter() - start, metrics(address)
        counted = {name: now[name] - before.get(name, 0) for name in now}
        if not now["num_requests_running"]:
            raise SystemExit("The answers ended before they had been timed.")
    tokens = counted["generation_tokens_total"]
    return {
        "sequences": round(tokens / counted[STEPS]),
        "tokens_per_second": round(tokens / seconds),
        # Not 0 if a prompt was read meanwhile, which spoils the figure.
        "prompt_tokens": round(counted["prompt_tokens_total"]),
    }


def answering_together(address, folder, workload):
    length, rng, before = int(workload), random.Random(workload), metrics(address)
    answer = LONG_ANSWER if length > 2048 else SHORT_ANSWER
    prompts = [rng.choices(range(100), k=length - answer) for _ in range(LENGTHS[workload])]
    body = {"model": folder, "prompt": prompts, "max_tokens": answer, "temperature": 0, "ignore_eos": True}
    # The answer is never read. Hanging up ends the sequences.
    with contextlib.closing(HTTPConnection(address.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        await_answers(address, before)
        figures = decoding_rate(address)
    while metrics(address)["num_requests_running"]:
        time.sleep(POLLING_SECONDS)
    return figures


def one_request(address, folder, length, rng):
    answer = rng.randint(1, length // 32)
    # Most are short, so that they fill the cache to the brim, and then outgrow it.
    count = math.ceil(rng.random() ** 3 * (length - answer))
    words = random.Random(0) if rng.random() < SHARING_A_PREFIX else rng
    prompt = words.choices(range(256), k=count)
    body = {"model": folder, "prompt": prompt, "max_tokens": answer, "temperature": 0, "ignore_eos": True}
    with requests.post(f"{address}/v1/completions", json=body | {"stream": True}, stream=True) as response:
        lines = filter(None, response.iter_lines())
        if response.ok and rng.random() < HANGING_UP:
            next(lines)
            return "hung_up"
        text = b"".join(lines)
    return "completed" if text.endswith(b"[DONE]") and b'"error"' not in text else "failed"


def megabytes(process):
    """What the server's processes hold of the host's memory, and of the GPU's."""
    family = process, *process.children(recursive=True)
    on_gpu = {}
    if DEVICE.type == "cuda":
        pynvml.nvmlInit()
        users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
        on_gpu = {user.pid: user.usedGpuMemory or 0 for user in users}
    host, gpu = sum(each.memory_info().rss for each in family), sum(on_gpu.get(each.pid, 0) for each in family)
    return round(host / 1e6), round(gpu / 1e6)


def hold(address, process, folder, arguments):
    """`host_and_gpu_mb` are the server's after each fifth of the time."""
    end = time.monotonic() + arguments.hold

    def client(seed):
        rng, outcomes = random.Random(seed), []
        while time.monotonic() < end:
            outcomes.append(one_request(address, folder, arguments.length, rng))
        return outcomes

    with ThreadPoolExecutor(arguments.requests) as pool:
        clients, memory = pool.map(client, range(arguments.requests)), []
        for _ in range(5):
            time.sleep(arguments.hold / 5)
            memory.append(megabytes(process))
        outcomes = Counter(itertools.chain.from_iterable(clients))
    figures = {"seconds": arguments.hold, "preemptions": round(metrics(address)["num_preemptions_total"])}
    figures["host_and_gpu_mb"] = memory
    return figures | {name: outcomes[name] for name in ("completed", "hung_up", "failed")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("model", choices=("teacher", "tokens", "student"))
    parser.add_argument("options", nargs="*", help="of vllm serve")
    parser.add_argument("--length", type=int, default=32768, help="of the longest sequence")
    parser.add_argument("--requests", type=int, default=12, help="at once")
    parser.add_argument(
        "--workloads", nargs="+", choices=[*LENGTHS, *WORKLOADS, "held"], default=[*LENGTHS, *WORKLOADS]
    )
    parser.add_argument("--hold", type=int, default=600, help="seconds")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_intermixed_args()

    folder = saved_config(arguments.shape, arguments.model)
    row = {name: getattr(arguments, name) for name in ("shape", "model", "options", "length", "requests")}
    row |= {"device": device_name(DEVICE), "vllm": version("vllm"), "torch": version("torch")}
    with server(folder, arguments) as (address, process):
        for workload in arguments.workloads:
            if workload in LENGTHS:
                figures = answering_together(address, folder, workload)
            elif workload in WORKLOADS:
                figures = bench(address, folder, workload, arguments)
            else:
                figures = hold(address, process, folder, arguments)
            append_row(arguments.out, row | {"workload": workload} | figures)


if __name__ == "__main__":
    main()
