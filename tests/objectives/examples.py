"""Small objectives and batches for tests."""

import numpy as np
import pyarrow as pa
import torch

from mcbert_ray.corpus.manifest import Vocabulary
from mcbert_ray.corpus.rows import PaddedRows
from mcbert_ray.model.architecture import Architecture
from mcbert_ray.objectives.loader import ObjectiveSource
from mcbert_ray.objectives.setup import MASK_RATE, Setup

PAD_ID, CLS_ID, SEP_ID, MASK_ID, NOTA_ID, SPECIAL_TOKEN_COUNT = 0, 2, 3, 4, 5, 6
SEQUENCE_LENGTH = 24


def create_objective(
    objective_name, vocab_size=150, candidate_count=5, nota_id=NOTA_ID, loss_weight=None, weight_std=0.2
):
    """Return an objective without dropout, whose `weight_std` makes no loss term negligible."""
    special_ids = tuple(range(SPECIAL_TOKEN_COUNT))
    vocabulary = Vocabulary(
        size=vocab_size, pad=PAD_ID, cls=CLS_ID, sep=SEP_ID, mask=MASK_ID, nota=nota_id, special=special_ids
    )
    main_architecture, controller_architecture = (
        Architecture(vocab_size, SEQUENCE_LENGTH, 2, width, 2 * width, head_count, width).with_dropout(0)
        for width, head_count in ((16, 2), (8, 1))
    )
    torch.manual_seed(0)
    objective = ObjectiveSource.from_name(objective_name).load_class()(
        Setup(
            main_architecture,
            controller_architecture,
            vocabulary,
            SEQUENCE_LENGTH,
            candidate_count,
            loss_weight,
        )
    )
    for parameter_name, parameter in objective.named_parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter_name.endswith("norm.weight")), std=weight_std)
    return objective


def create_rows(input_ids, sentence_starts=None):
    table = pa.table({"input_ids": input_ids, "sentence_starts": sentence_starts or [[1]] * len(input_ids)})
    return PaddedRows.from_table(table, SEQUENCE_LENGTH, PAD_ID)


def create_random_rows(row_count, vocab_size, seed):
    generator = np.random.default_rng(seed)
    lengths = generator.integers(4, SEQUENCE_LENGTH - 1, row_count)
    return create_rows(
        [[CLS_ID, *generator.integers(SPECIAL_TOKEN_COUNT, vocab_size, length), SEP_ID] for length in lengths]
    )


def create_batch(objective, row_count=4, seed=0):
    vocab_size = objective.setup.vocabulary.size
    rows, random_rows = (
        create_random_rows(row_count, vocab_size, seed),
        create_random_rows(row_count, vocab_size, seed + 1),
    )
    return objective.make_batch(rows, random_rows, (seed,), 0, MASK_RATE)
