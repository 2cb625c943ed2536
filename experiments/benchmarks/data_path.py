"""Measure the tokens per second of one core, from Parquet shards to batches with their masks and noise.

python experiments/benchmarks/data_path.py RUN
"""

import sys
import time

import pyarrow as pa
import torch

from mcbert_ray.config.load import load_experiment
from mcbert_ray.corpus.manifest import Manifest
from mcbert_ray.pretrain.data_loader import iter_training_batches
from mcbert_ray.pretrain.sampler import DistributedRowSampler, get_batch_indices
from mcbert_ray.pretrain.store import create_expected_plans
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import RunLayout

BATCH_SIZE, TOKEN_COUNT = 256, 20e6


def main() -> None:
    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    run = StoragePath.parse(sys.argv[1])
    manifest = Manifest.from_directory(RunLayout(run).corpus_directory)
    config = {
        "name": run.name,
        "storage": str(run.parent),
        "corpus": {"sources": "unused", "sequence_length": manifest.sequence_length},
        "pretrain": {"size": "tiny", "steps": 1000},
        "models": {name: {"objective": name} for name in ("roberta", "electra", "mcbert", "bert")},
    }
    for plan in create_expected_plans(load_experiment(config)):
        objective, formatted_throughputs = plan.objective.load_class()(plan.setup), []
        for world_size in (1, 1, 8):  # the first iteration is a warmup
            sampler = DistributedRowSampler(
                RunLayout(run).corpus_directory,
                manifest,
                0,
                BATCH_SIZE,
                get_batch_indices(0, world_size, BATCH_SIZE),
            )
            steps = range(round(TOKEN_COUNT * world_size / plan.tokens_per_step))
            start_time = time.process_time()
            batches = iter_training_batches(
                objective, sampler, steps, map(sampler.read_window, sampler.get_window_indices(steps))
            )
            token_count = sum(batch.ids.numel() for batch in batches)
            tokens_per_second = token_count / (time.process_time() - start_time)
            formatted_throughputs.append(f"{tokens_per_second / 1e6:5.1f}M at world size {world_size}")
        print(f"{plan.name:8}", ", ".join(formatted_throughputs[1:]))


if __name__ == "__main__":
    main()
