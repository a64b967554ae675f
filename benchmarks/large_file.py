"""Time and memory of drawing calibration tokens from a huge file, which is made by repeating a small one.

    python benchmarks/large_file.py book.txt --format jsonl --gigabytes 10

The memory is the rise in the process's peak, so it leaves out the imports and the tokenizer.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import pyarrow.parquet
from transformers import AutoTokenizer

from hf_hybrid_gdn.data.sources import read_tokens


def peak_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def write(path, text, size):
    """Each line is a row. A row group of Parquet has 100 MB, as on the Hub."""
    rows = [{"text": line} for line in text.splitlines() if line.strip()]
    if path.suffix == ".parquet":
        table = pyarrow.Table.from_pylist(rows * (10**8 // len(text)))
        with pyarrow.parquet.ParquetWriter(path, table.schema, use_dictionary=False) as writer:
            while path.stat().st_size < size:
                writer.write_table(table, row_group_size=len(table))
        return
    content = text if path.suffix == ".txt" else "".join(json.dumps(row) + "\n" for row in rows)
    with path.open("wb") as file:
        while file.tell() < size:
            file.write(content.encode())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="UTF-8 text")
    parser.add_argument("--format", choices=("txt", "jsonl", "parquet"), default="txt")
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--tokens", type=int, default=2_000_000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()

    tokenizer, text = AutoTokenizer.from_pretrained(arguments.tokenizer), arguments.file.read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"large.{arguments.format}")
        # In another process, so that writing does not raise this one's peak.
        writer = multiprocessing.Process(target=write, args=(path, text, arguments.gigabytes * 1e9))
        writer.start()
        writer.join()
        before, start = peak_gb(), time.perf_counter()
        ids = read_tokens(path, tokenizer, len(tokenizer), arguments.tokens)
        cost = {"seconds": round(time.perf_counter() - start, 1), "added_peak_gb": round(peak_gb() - before, 2)}
    print(json.dumps({"format": path.suffix, "gigabytes": arguments.gigabytes, "tokens": ids.numel()} | cost))


if __name__ == "__main__":
    main()
