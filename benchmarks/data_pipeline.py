"""Peak memory and speed of preparation as the corpus grows, and the speed of serving batches.

python -m benchmarks.data_pipeline [--megabytes 100 1000] [--tokenizer NAME]
"""

import argparse
import csv
import itertools
import json
import multiprocessing
import random
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.feather
import pyarrow.parquet

from fp8dist_train.data import Batches, DataConfig, prepare
from fp8dist_train.data.sources import standard_library

SEQ_LEN, BATCH, STEPS = 4096, 64, 50


def write_corpus(path: Path, megabytes: float) -> None:
    """Documents of 200 to 8,000 characters, cut at random from the standard library. Ids are their bytes."""
    text = "".join(file.path.read_text(encoding="utf-8") for file in standard_library()[0].files)
    draw, documents, size = random.Random(0), [], 0
    holds_ids = path.name.endswith((".bin", ".ids.arrow"))
    while size < megabytes * 1e6:
        start = draw.randrange(len(text) - 8000)
        documents.append(text[start : start + draw.randint(200, 8000)])
        size += len(documents[-1]) * (2 if holds_ids else 1)
    if holds_ids:
        rows = [np.append(np.frombuffer(each.encode(), np.uint8), np.uint16(256)) for each in documents]
    if path.suffix == ".bin":
        np.concatenate(rows).tofile(path)
    elif path.suffix in (".parquet", ".arrow"):
        table = pyarrow.table({"input_ids": rows} if holds_ids else {"text": documents})
        # One row group or batch: the hardest case for a reader's memory.
        if path.suffix == ".parquet":
            pyarrow.parquet.write_table(table, path, row_group_size=len(table))
        else:
            pyarrow.feather.write_feather(table, path, compression="uncompressed", chunksize=len(table))
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            if path.suffix == ".csv":
                csv.writer(file).writerows([each] for each in ("text", *documents))
            elif path.suffix == ".jsonl":
                file.writelines(json.dumps({"text": each}) + "\n" for each in documents)
            else:
                file.writelines(documents)


def memory_megabytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1000


def measure(config: DataConfig) -> dict[str, float]:
    before, start = memory_megabytes("VmRSS"), time.process_time()
    corpus = prepare(config)
    prepare_seconds, peak = time.process_time() - start, memory_megabytes("VmHWM")
    start = time.process_time()
    prepare(config)
    reopen_seconds = time.process_time() - start
    batches = Batches(
        corpus,
        seq_len=SEQ_LEN,
        global_batch=BATCH,
        seed=0,
        dp_rank=0,
        dp_size=1,
        vocab_size=corpus.tokenizer.vocab_size,
    )
    start = time.process_time()
    served = sum(batch.tokens.numel() for batch in itertools.islice(batches.prefetch(0), STEPS))
    return {
        "tokens": corpus.tokens,
        "prepare_cpu_seconds": round(prepare_seconds, 2),
        "reopen_cpu_seconds": round(reopen_seconds, 3),
        "added_peak_megabytes": peak - before,
        "served_tokens_per_cpu_second": round(served / (time.process_time() - start)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000])
    parser.add_argument(
        "--formats", nargs="+", default=["txt", "jsonl", "csv", "parquet", "arrow", "bin", "ids.arrow"]
    )
    parser.add_argument("--tokenizer", default="bytes")
    args = parser.parse_args()
    for suffix, megabytes in itertools.product(args.formats, args.megabytes):
        # A fresh process for each, so that its peak is its own.
        context = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as fresh:
            path = Path(folder, f"corpus.{suffix}")
            write_corpus(path, megabytes)
            held_out = Path(folder, "held-out.txt")  # so that the search for overlap is measured too
            held_out.write_text("Held out.")
            config = DataConfig(
                path=str(path), validation_path=str(held_out), tokenizer=args.tokenizer, cache_dir=folder
            )
            result = fresh.submit(measure, config).result()
        print(json.dumps({"format": suffix, "megabytes": megabytes, **result}), flush=True)


if __name__ == "__main__":
    main()
