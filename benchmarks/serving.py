"""Whole requests through vLLM's HTTP server, with random weights.

    python benchmarks/serving_http.py 8b tokens --hold 600 --out serving.jsonl
    python benchmarks/serving_http.py 8b teacher --out serving.jsonl -- --kv-cache-dtype fp8

`vllm bench serve` sends long prompts, a shared prefix and mixed lengths. With --hold, more clients than fit then keep
the server busy for so many seconds, and some of them hang up early. What follows `--` goes to `vllm serve`.
"""

import argparse
import contextlib
import itertools
import math
import random
import re
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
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
    return {"workload": workload} | {name: round(figures[name], 1) for name in FIGURES}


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
    counts = re.findall(r"^vllm:num_preemptions_total.* (\S+)$", requests.get(f"{address}/metrics").text, re.MULTILINE)
    figures = {"workload": "held", "seconds": arguments.hold, "preemptions": sum(map(float, counts))}
    figures["host_and_gpu_mb"] = memory
    return figures | {name: outcomes[name] for name in ("completed", "hung_up", "failed")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("model", choices=("teacher", "tokens", "student"))
    parser.add_argument("options", nargs="*", help="of vllm serve")
    parser.add_argument("--length", type=int, default=32768, help="of the longest sequence")
    parser.add_argument("--requests", type=int, default=64, help="at once")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--hold", type=int, default=0, help="seconds")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_intermixed_args()

    folder = saved_config(arguments.shape, arguments.model)
    row = {name: getattr(arguments, name) for name in ("shape", "model", "options", "length", "requests")}
    row |= {"part": "http", "device": device_name(DEVICE)}
    with server(folder, arguments) as (address, process):
        for workload in arguments.workloads:
            append_row(arguments.out, row | bench(address, folder, workload, arguments))
        if arguments.hold:
            append_row(arguments.out, row | hold(address, process, folder, arguments))


if __name__ == "__main__":
    main()
