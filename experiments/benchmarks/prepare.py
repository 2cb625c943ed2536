"""Time `mcbert prepare`: against `datasets.map`, on 100 MB and 1 GB, and on one line of 200 MB.

python experiments/benchmarks/prepare.py {speed,scaling,line} TEXT_DIRECTORY
"""

import argparse
import contextlib
import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
from rich.console import Console
from tokenizers import Tokenizer

from mcbert_ray.cluster.connection import connect_to_ray
from mcbert_ray.config.corpus import CorpusConfig, SourceConfig
from mcbert_ray.corpus.build import CorpusBuilder
from mcbert_ray.corpus.readers.documents import read_documents
from mcbert_ray.corpus.readers.files import list_source_files
from mcbert_ray.corpus.readers.spans import Span
from mcbert_ray.corpus.tokenizer import fetch_tokenizer
from mcbert_ray.progress import Progress
from mcbert_ray.storage.path import StoragePath

TOKENIZER_NAMES = ("google-bert/bert-base-uncased", "FacebookAI/roberta-base")
MAX_MEMORY_BYTES = 4 * 2**30


def measure_speed(texts, directory):
    """Print the MB/s on `texts` of `datasets.map`, which only tokenizes, and of the full `prepare` stage."""
    corpus_file = write_jsonl(directory / "text.jsonl", texts)
    text_megabytes = sum(len(text.encode()) for text in texts) / 1e6
    peer_results = {
        tokenizer_name: time_peer(texts, tokenizer_name, directory) for tokenizer_name in TOKENIZER_NAMES
    }
    with connect_to_ray():
        from mcbert_ray.corpus.ray_data import run_on_ray

        def time_prepare(tokenizer_source, run):
            corpus_config, start_time = (
                CorpusConfig(sources=corpus_file, tokenizer=tokenizer_source),
                time.perf_counter(),
            )
            manifest = CorpusBuilder(
                corpus_config, StoragePath.parse(run), Progress(Console(quiet=True)), run_on_ray
            ).build_corpus()
            return time.perf_counter() - start_time, manifest

        # Start the workers with the last tokenizer, so that the first tokenizer's word cache stays empty.
        time_prepare(TOKENIZER_NAMES[-1], directory / "warmup")
        for run_index, (tokenizer_name, (peer_seconds, expected_token_counts)) in enumerate(
            peer_results.items()
        ):
            prepare_seconds, manifest = time_prepare(tokenizer_name, directory / str(run_index))
            shard_files = [
                directory / f"{run_index}/corpus" / shard.file
                for shard in manifest.train + manifest.validation
            ]
            token_counts = count_token_ids(pq.read_table(shard_files)["input_ids"])
            token_counts[[manifest.vocabulary.cls, manifest.vocabulary.sep]] = 0
            formatted_throughputs = ", ".join(
                f"{mode} {text_megabytes / mode_seconds:.1f}" for mode, mode_seconds in peer_seconds.items()
            )
            print(
                f"{tokenizer_name}, MB/s on {text_megabytes:.0f} MB: "
                f"prepare {text_megabytes / prepare_seconds:.1f}; "
                f"datasets.map {formatted_throughputs}; "
                f"{min(peer_seconds.values()) / prepare_seconds:.2f}x the faster mode; "
                f"packing efficiency {manifest.packing_efficiency:.1%}; "
                f"equal token counts: {np.array_equal(token_counts, expected_token_counts)}"
            )


def time_peer(texts, tokenizer_name, directory):
    """Return the seconds that `datasets.map` takes on `texts` by parallelism mode, and the token counts."""
    import datasets

    datasets.disable_progress_bars()
    tokenizer = Tokenizer.from_str(fetch_tokenizer(tokenizer_name).json)
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(directory / "arrow")
    dataset, seconds_by_mode = datasets.load_from_disk(directory / "arrow"), {}

    def encode_batch(batch):
        encodings = tokenizer.encode_batch_fast(batch["text"], add_special_tokens=False)
        return {"input_ids": [encoding.ids for encoding in encodings]}

    for mode, process_count in (("with processes", os.cpu_count()), ("with threads", None)):
        os.environ["TOKENIZERS_PARALLELISM"] = "false" if process_count else "true"
        start_time = time.perf_counter()
        tokenized_dataset = dataset.map(
            encode_batch,
            batched=True,
            batch_size=128,
            num_proc=process_count,
            remove_columns="text",
            load_from_cache_file=False,
        )
        seconds_by_mode[mode] = time.perf_counter() - start_time
    return seconds_by_mode, count_token_ids(tokenized_dataset.data["input_ids"])


def count_token_ids(token_ids):
    return sum(np.bincount(chunk.flatten().to_numpy(), minlength=2**16) for chunk in token_ids.chunks)


def measure_scaling(texts, directory):
    small_measurement, large_measurement = (
        time_command(
            write_jsonl(directory / f"{size_megabytes}.jsonl", repeat_texts(texts, size_megabytes * 10**6))
        )
        for size_megabytes in (100, 1000)
    )
    print(
        "ten times the text: {:.1f}x the time, {:.2f}x the memory".format(
            *np.divide(large_measurement, small_measurement)
        )
    )


def measure_long_line(texts, directory):
    text = " ".join(repeat_texts(texts, 200 * 10**6)).replace("\n", " ")
    (directory / "line.txt").write_text(text, "utf-8")
    time_command(directory / "line.txt")
    time_command(write_jsonl(directory / "line.jsonl", [text]))


def repeat_texts(texts, byte_count):
    """Yield `byte_count` bytes of `texts`. Each copy permutes the uppercase letters, to create new words."""
    uppercase_letters, generator = list(string.ascii_uppercase.encode()), random.Random(0)
    while True:
        translation_table = bytes.maketrans(string.ascii_uppercase.encode(), bytes(uppercase_letters))
        for text in texts:
            text_bytes = text.encode()
            yield text_bytes.translate(translation_table).decode()
            if (byte_count := byte_count - len(text_bytes)) <= 0:
                return
        generator.shuffle(uppercase_letters)


def write_jsonl(file, texts):
    with file.open("w", encoding="utf-8") as stream:
        stream.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    return str(file)


def time_command(source_file):
    """Run `mcbert prepare` on `source_file`; return its duration in seconds and peak memory in bytes."""
    source_file, model_configs = Path(source_file), {"untrained": {"objective": "untrained"}}
    config = {
        "storage": str(source_file.parent),
        "corpus": {"sources": str(source_file)},
        "models": model_configs,
    }
    experiment_file = source_file.with_name(f"run-{source_file.name}.yaml")
    experiment_file.write_text(json.dumps(config))
    start_time, peak_bytes = time.perf_counter(), 0
    with psutil.Popen(
        [sys.executable, "-m", "mcbert_ray", "prepare", experiment_file], stdout=subprocess.DEVNULL
    ) as root_process:
        while root_process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak_bytes = max(
                    peak_bytes,
                    sum(
                        process.memory_full_info().pss
                        for process in (root_process, *root_process.children(True))
                    ),
                )
            if peak_bytes > MAX_MEMORY_BYTES:
                root_process.terminate()
            time.sleep(0.2)
    elapsed_seconds = time.perf_counter() - start_time
    print(
        f"{source_file.name}: exit code {root_process.returncode}, {elapsed_seconds:.1f} s, "
        f"peak {peak_bytes / 2**30:.2f} GiB",
        flush=True,
    )
    return elapsed_seconds, peak_bytes


def main():
    benchmarks = {"speed": measure_speed, "scaling": measure_scaling, "line": measure_long_line}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("text_directory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        source = SourceConfig(path=arguments.text_directory)
        files = list_source_files(source, StoragePath.parse(directory)).files
        texts = [text for file in files for text, _ in read_documents(source, Span(file, file.byte_count))]
        random.Random(0).shuffle(texts)  # balances the long documents between the peer's processes
        benchmarks[arguments.benchmark](texts, Path(directory))


if __name__ == "__main__":
    main()
