"""Splits a task's files and rows into a training set and a dev set."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from mcbert_ray.config.tasks import TaskConfig
from mcbert_ray.errors import McbertError
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.tasks.examples import Examples
from mcbert_ray.tasks.readers.files import resolve_files
from mcbert_ray.tasks.readers.tabular import normalize_name

SPLIT_SEED = 0


@dataclass(frozen=True)
class DevSplitter:
    """Splits the files and rows of the task `config` into train and dev.

    `is_disjoint` is False only to verify a stored task whose splits could have a text in common.
    """

    config: TaskConfig
    is_disjoint: bool = True

    def find_files(self) -> list[list[StoragePath]]:
        """Return the train files, then the dev files if any.

        A file that matches both `config.train` and `config.dev` is omitted from the train files unless no
        train file would remain, and otherwise from the dev files unless no dev file would remain.
        """
        split_files = [resolve_files(path) for path in (self.config.train, self.config.dev) if path]
        if len(split_files) == 1 or not self.is_disjoint:
            return split_files
        train_files, dev_files = split_files
        train_files = [file for file in train_files if file not in dev_files] or train_files
        return [train_files, [file for file in dev_files if file not in train_files] or dev_files]

    def split_examples(self, splits: list[Examples], strata: Sequence[Hashable]) -> tuple[Examples, Examples]:
        """Return the train and dev examples, which are the elements of `splits` if its length is 2.

        Otherwise `strata` has a value for each row, and `config.dev_share` of each stratum's distinct
        texts are held out, leaving at least one for training. A text is in the stratum of its first row.
        """
        if len(splits) == 2:
            return splits[0], splits[1]
        examples, groups_by_stratum = splits[0], defaultdict(list)
        groups = self._group_rows(examples)
        # Unlike Generator, RandomState gives the same values in every NumPy version.
        for group_index in np.random.RandomState(SPLIT_SEED).permutation(len(groups)).tolist():
            groups_by_stratum[strata[groups[group_index][0]]].append(groups[group_index])
        dev_indices: set[int] = set()
        for stratum_groups in groups_by_stratum.values():
            dev_group_count = max(1, round(self.config.dev_share * len(stratum_groups)))
            dev_indices.update(*stratum_groups[: min(dev_group_count, len(stratum_groups) - 1)])
        if not dev_indices:
            raise McbertError(
                f"{self.config.train} has {len(groups):,} distinct texts in {len(examples):,} rows, "
                "but a held-out dev set needs at least 2 in one class or stratum; "
                "add rows, or set the task's dev"
            )
        train_indices = set(range(len(examples))) - dev_indices
        return examples.select_rows(sorted(train_indices)), examples.select_rows(sorted(dev_indices))

    def _group_rows(self, examples: Examples) -> list[list[int]]:
        """Return the row indices of `examples` grouped by normalized text, unordered pair, or qa passage."""
        if not self.is_disjoint:
            return [[index] for index in range(len(examples))]
        is_qa = isinstance(examples.labels[0], dict)
        columns = [examples.pairs] if is_qa else [examples.texts, examples.pairs]
        groups = defaultdict(list)
        for index, texts in enumerate(zip(*filter(None, columns), strict=True)):
            groups[frozenset(map(normalize_name, texts))].append(index)
        return list(groups.values())
