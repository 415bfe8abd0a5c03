"""Peak memory and speed of tokenising as the corpus grows, and the speed of serving batches.

python -m benchmarks.data_pipeline [--megabytes 100 1000] [--tokenizer NAME]
"""

import argparse
import itertools
import json
import multiprocessing
import random
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from fp8dist_train.data import Batches, DataConfig, prepare
from fp8dist_train.data.sources import standard_library

SEQ_LEN, BATCH, STEPS = 4096, 64, 50


def write_corpus(path: Path, megabytes: float) -> None:
    """Documents of 200 to 8,000 characters, cut at random from the standard library."""
    text = "".join(file.path.read_text(encoding="utf-8") for file in standard_library()[0].files)
    draw, documents, size = random.Random(0), [], 0
    while size < megabytes * 1e6:
        start = draw.randrange(len(text) - 8000)
        documents.append(text[start : start + draw.randint(200, 8000)])
        size += len(documents[-1])
    if path.suffix == ".parquet":
        import pyarrow.parquet

        # One row group: the hardest case for a reader's memory.
        pyarrow.parquet.write_table(pyarrow.table({"text": documents}), path, row_group_size=len(documents))
        return
    with path.open("w", encoding="utf-8") as file:
        for document in documents:
            file.write(json.dumps({"text": document}) + "\n" if path.suffix == ".jsonl" else document)


def memory_megabytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1000


def measure(config: DataConfig) -> dict[str, float]:
    before, start = memory_megabytes("VmRSS"), time.process_time()
    corpus = prepare(config)
    prepare_seconds, peak = time.process_time() - start, memory_megabytes("VmHWM")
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
        "added_peak_megabytes": peak - before,
        "served_tokens_per_cpu_second": round(served / (time.process_time() - start)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--formats", nargs="+", default=["txt", "jsonl", "parquet"])
    parser.add_argument("--tokenizer", default="bytes")
    args = parser.parse_args()
    for suffix, megabytes in itertools.product(args.formats, args.megabytes):
        # A fresh process for each, so that its peak is its own.
        context = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as fresh:
            path = Path(folder, f"corpus.{suffix}")
            write_corpus(path, megabytes)
            config = DataConfig(path=str(path), tokenizer=args.tokenizer, cache_dir=folder)
            result = fresh.submit(measure, config).result()
        print(json.dumps({"format": suffix, "megabytes": megabytes, **result}), flush=True)


if __name__ == "__main__":
    main()
