from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mcbert_ray.corpus.manifest import Manifest, Shard
from mcbert_ray.pretrain.data_loader import iter_training_batches
from mcbert_ray.pretrain.sampler import DistributedRowSampler, get_batch_indices, read_row_groups
from mcbert_ray.storage.path import StoragePath
from tests.objectives.examples import CLS_ID, SEP_ID, SEQUENCE_LENGTH, create_objective

SHARD_ROW_COUNTS = (300, 257, 443)


@pytest.fixture(scope="module")
def create_sampler(tmp_path_factory):
    """Return a factory of samplers over a corpus in which each row's tokens encode its index."""
    directory, shards, first_row_index = tmp_path_factory.mktemp("corpus"), [], 0
    for row_count in SHARD_ROW_COUNTS:
        input_ids = [
            [CLS_ID, *[10 + row_index] * 15, SEP_ID]
            for row_index in range(first_row_index, first_row_index + row_count)
        ]
        table = pa.table({"input_ids": input_ids, "sentence_starts": [[1]] * row_count})
        pq.write_table(table, directory / f"{first_row_index}.parquet", row_group_size=16)
        shards.append(Shard(file=f"{first_row_index}.parquet", rows=row_count, tokens=17 * row_count))
        first_row_index += row_count
    manifest = Manifest.model_construct(
        rows_per_group=16,
        train=shards,
        sequence_length=SEQUENCE_LENGTH,
        vocabulary=MCBERT_OBJECTIVE.setup.vocabulary,
    )
    return lambda batch_size, rank=0, world_size=1, seed=0: DistributedRowSampler(
        StoragePath.parse(directory),
        manifest,
        seed,
        batch_size,
        get_batch_indices(rank, world_size, batch_size),
    )


MCBERT_OBJECTIVE = create_objective("mcbert", vocab_size=1010)


def list_batches(sampler, steps):
    windows = map(sampler.read_window, sampler.get_window_indices(steps))
    return list(iter_training_batches(MCBERT_OBJECTIVE, sampler, steps, windows))


@given(st.integers(5, 40), st.integers(2, 5), st.integers(0, 10**6))
def test_global_batch_is_independent_of_world_size_and_start_step(
    create_sampler, batch_size, world_size, step
):
    global_batch = list_batches(create_sampler(batch_size), range(max(0, step - 2), step + 1))[-1]
    local_batches = [
        list_batches(create_sampler(batch_size, rank, world_size), range(step, step + 1))[0]
        for rank in range(world_size)
    ]
    for expected_tensor, *local_tensors in zip(global_batch, *local_batches, strict=True):
        assert torch.equal(torch.cat(local_tensors), expected_tensor)


def test_each_epoch_is_different_permutation_of_all_rows(create_sampler):
    row_sequences = [
        torch.cat(
            [batch.ids[:, 1] for batch in list_batches(create_sampler(20, seed=seed), range(100))]
        ).tolist()
        for seed in (0, 1)
    ]
    first_epoch_ids, second_epoch_ids = row_sequences[0][:1000], row_sequences[0][1000:]
    assert Counter(first_epoch_ids) == Counter(second_epoch_ids) == Counter(range(10, 1010))
    assert first_epoch_ids != second_epoch_ids and row_sequences[0] != row_sequences[1]


def test_worker_reads_about_quarter_of_corpus_at_world_size_4(create_sampler, monkeypatch):
    group_counts = []

    def read_and_count_groups(file, group_indices):
        group_counts.append(len(group_indices))
        return read_row_groups(file, group_indices)

    monkeypatch.setattr("mcbert_ray.pretrain.sampler.read_row_groups", read_and_count_groups)
    for rank in range(4):
        group_counts.clear()
        list_batches(create_sampler(20, rank, 4), range(50))
        assert 250 <= 16 * sum(group_counts) <= 300
