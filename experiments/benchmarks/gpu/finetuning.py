"""Time the fine-tuning of a randomly initialized BERT on synthetic tasks with GLUE's sequence lengths."""

import json
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from experiments.benchmarks.gpu.timing import (
    DEVICE,
    Measurement,
    profile_kernels,
    synchronize_device,
    time_calls,
)
from mcbert_ray.checkpoints.conversion import build_checkpoint_files
from mcbert_ray.checkpoints.index import list_expected_checkpoints
from mcbert_ray.config.load import load_experiment
from mcbert_ray.finetune.hyperparameters import Hyperparameters
from mcbert_ray.finetune.scheduler import TrialScheduler
from mcbert_ray.finetune.trainer import FineTuner
from mcbert_ray.model.architecture import Architecture
from mcbert_ray.model.encoder import Encoder
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.sweep.gpu_memory import MAX_DEFAULT_TRIALS_PER_GPU
from mcbert_ray.tasks import store

BERT_BASE = Architecture(30522, 512, layers=12, width=768, ffn=3072, heads=12, embedding_size=768, segments=2)
LEARNING_RATE = 2e-5
DEV_ROW_COUNT = 32


class SyntheticTaskSpec(NamedTuple):
    batch_size: int
    row_count: int
    mean_length: float
    length_std: float
    distinct_token_count: int


# Sequence lengths and distinct token counts with bert-base-uncased's tokenizer. MNLI is truncated to 8,000
# rows, but keeps nearly the full vocabulary, since the distinct token count determines the optimizer's cost.
TASK_SPECS = {
    "rte": SyntheticTaskSpec(16, 2490, 70.2, 41.2, 13865),
    "mnli": SyntheticTaskSpec(32, 8000, 40.2, 19.1, 28000),
    "cola": SyntheticTaskSpec(32, 8551, 11.3, 4.1, 5587),
}

type TrialInputs = tuple[StoragePath, StoragePath]  # the directories of the checkpoint and the tokenized task


def write_inputs(
    directory: Path, architecture: Architecture, task_specs: dict[str, SyntheticTaskSpec]
) -> dict[str, TrialInputs]:
    """Write a checkpoint and tasks under `directory` in a run's layout; return the inputs by task name."""
    task_configs = [
        _write_task(directory, f"{name}-like", task_spec) for name, task_spec in task_specs.items()
    ]
    config = {"name": "run", "storage": str(directory), "sweep": {"tasks": task_configs}}
    experiment = load_experiment(config | {"models": {"bert": {"pretrained": "generated/bert"}}})
    [checkpoint] = list_expected_checkpoints(experiment)
    vocabulary = {"[CLS]": 0, "[SEP]": 1} | {
        f"w{index}": index for index in range(2, architecture.vocab_size)
    }
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[SEP]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 1), ("[CLS]", 0))
    weights = Encoder(architecture).state_dict(prefix="encoder.")
    file_contents = build_checkpoint_files(architecture, weights, "BertModel", {}) | {
        "tokenizer.json": tokenizer.to_str().encode()
    }
    for name, content in file_contents.items():
        (checkpoint.directory / name).write_bytes(content)
    return {
        name: (checkpoint.directory, store.ensure_task_tokenized(experiment, f"{name}-like", checkpoint))
        for name in task_specs
    }


def _write_task(directory: Path, task_name: str, task_spec: SyntheticTaskSpec) -> dict[str, str]:
    """Write the files of `task_name` under `directory`, and return the task's entry for `sweep.tasks`.

    Lengths follow a gamma distribution. Tokens follow Zipf's law, and each occurs at least once.
    """
    generator, row_count = np.random.default_rng(0), task_spec.row_count + DEV_ROW_COUNT
    gamma_scale = task_spec.length_std**2 / task_spec.mean_length
    word_counts = (
        np.rint(generator.gamma(task_spec.mean_length / gamma_scale, gamma_scale, row_count))
        .clip(3, 300)
        .astype(int)
        - 2
    )
    word_ids = (task_spec.distinct_token_count ** generator.random(word_counts.sum())).astype(int)
    word_ids[: task_spec.distinct_token_count] = np.arange(task_spec.distinct_token_count)
    word_ids_by_row = np.split(generator.permutation(word_ids) + 2, np.cumsum(word_counts)[:-1])
    lines = [
        json.dumps({"text": " ".join(f"w{word_id}" for word_id in row_word_ids), "label": f"c{index % 2}"})
        for index, row_word_ids in enumerate(word_ids_by_row)
    ]
    directory.mkdir(exist_ok=True)
    files = {split: directory / f"{task_name}-{split}.jsonl" for split in store.SPLIT_NAMES}
    files["train"].write_text("\n".join(lines[DEV_ROW_COUNT:]))
    files["dev"].write_text("\n".join(lines[:DEV_ROW_COUNT]))
    return {"name": task_name} | {split: str(file) for split, file in files.items()}


def measure_mcbert_ray(
    inputs: TrialInputs,
    task_spec: SyntheticTaskSpec,
    duration_seconds: float,
    trial_count: int = MAX_DEFAULT_TRIALS_PER_GPU,
) -> Measurement:
    """Return the examples per second of `trial_count` concurrent trials, after CUDA graph capture.

    If `duration_seconds` is 0, only compile.
    """
    torch.set_num_threads(1)
    hyperparameters, seeds = (
        Hyperparameters(LEARNING_RATE, task_spec.batch_size, seed=0, epochs=1),
        iter(range(10**6)),
    )
    with closing(TrialScheduler(FineTuner(DEVICE))) as scheduler:

        def run_trials(concurrency: int, epoch_count: int = 1) -> Sequence[str]:
            futures = [
                scheduler.submit_trial(
                    *inputs, replace(hyperparameters, seed=next(seeds), epochs=epoch_count)
                )
                for _ in range(concurrency)
            ]
            return [future.result() for future in futures][0].warnings  # noqa: RUF015 (awaits every trial)

        warnings = run_trials(trial_count if duration_seconds else 1)
        if not duration_seconds:
            return Measurement(0)
        epoch_count = max(1, round(duration_seconds / time_calls(lambda: run_trials(trial_count), 1)))
        examples_per_second = (
            trial_count
            * epoch_count
            * task_spec.row_count
            / time_calls(lambda: run_trials(trial_count, epoch_count), 1)
        )
        kernel_profile = profile_kernels(
            lambda: run_trials(1), step_count=-(-task_spec.row_count // task_spec.batch_size)
        )
    return Measurement(examples_per_second, ", ".join([f"{trial_count} trials", *warnings]), kernel_profile)


def measure_transformers(
    inputs: TrialInputs, task_spec: SyntheticTaskSpec, duration_seconds: float, barrier=None
) -> Measurement:
    """Return the examples per second of one process's training loop in bf16, with fused AdamW.

    Each batch is padded to its maximum length. If `duration_seconds` is 0, only warm up.
    """
    import transformers

    torch.set_num_threads(1)
    config = transformers.BertConfig.from_json_file((inputs[0] / "config.json").path)
    with DEVICE:
        model = transformers.BertForSequenceClassification(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.98), eps=1e-6, fused=True)
    examples, generator = store.read_tokenized_examples(inputs[1], "train"), np.random.default_rng(0)

    def run_step() -> None:
        indices = generator.integers(len(examples), size=task_spec.batch_size)
        attention_mask = np.arange(examples.lengths[indices].max()) < examples.lengths[indices, None]
        input_ids = np.zeros(attention_mask.shape, np.int64)
        input_ids[attention_mask] = examples.ids[examples.get_token_indices(indices)]
        input_ids, attention_mask, labels = (
            torch.from_numpy(array).to(DEVICE).long()
            for array in (input_ids, attention_mask, examples.targets[indices])
        )
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(input_ids, attention_mask=attention_mask, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    time_calls(run_step, 20)
    if not duration_seconds:
        return Measurement(0)
    barrier.wait(60)
    start_time, step_count = time.perf_counter(), 0
    while time.perf_counter() - start_time < duration_seconds:
        run_step()
        step_count += 1
    synchronize_device()
    return Measurement(step_count * task_spec.batch_size / (time.perf_counter() - start_time))
