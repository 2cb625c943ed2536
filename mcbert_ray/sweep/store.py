"""Stored trials: one directory per cell under RUN/trials, of Parquet files with one row per trial.

An actor writes each trial as a fragment file of one row. The driver later compacts a cell's fragments into
`all.parquet`, so reading a whole run takes one listing and about one file per cell.
"""

import io
from collections import defaultdict
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from mcbert_ray.checkpoints.index import TRIAL_FILE_PATTERN
from mcbert_ray.config.duration import Duration
from mcbert_ray.finetune.hyperparameters import Hyperparameters
from mcbert_ray.storage.path import (
    FORMAT_VERSION,
    CorruptedFileError,
    MissingFileError,
    StorageError,
    StoragePath,
)
from mcbert_ray.storage.run_layout import RunLayout
from mcbert_ray.sweep.trials import SweepCell, Trial, to_flat_dict

COMPACTED_FILE_NAME = "all.parquet"
IO_THREAD_COUNT = 16
_COLUMNS_BY_TYPE = {
    pa.string(): "id model budget task warmup precision search inputs status error device",
    pa.int64(): "pretrain_seed batch_size seed epochs round runs_per_device",
    pa.float64(): "flops learning_rate weight_decay layer_decay dropout seconds",
    pa.bool_(): "diverged",
    pa.list_(pa.float64()): "scores",
    pa.large_binary(): "predictions",
}
TRIAL_SCHEMA = pa.schema(
    [(name, data_type) for data_type, names in _COLUMNS_BY_TYPE.items() for name in names.split()],
    {"format": str(FORMAT_VERSION)},
)
_COLUMNS_WITHOUT_PREDICTIONS = TRIAL_SCHEMA.names[:-1]
_OPTIONAL_COLUMNS = {"dropout"}  # in a format 1 file, a missing column means null
_READ_ERRORS = (OSError, pa.ArrowException)

type TrialRow = dict[str, Any]


def get_cell_directory(run: StoragePath, cell: SweepCell) -> StoragePath:
    return RunLayout(run).trials_directory / cell.path


def write_trial(run: StoragePath, trial: Trial, predictions: NDArray[Any] | None = None) -> None:
    """Store `trial` and its `predictions` [epoch_count, dev_row_count, ...] as a fragment file."""
    _write_rows(_get_fragment_file(run, trial, trial.status), [_serialize_trial(trial, predictions)])


def write_cell(
    run: StoragePath, trials_with_predictions: Iterable[tuple[Trial, NDArray[Any] | None]]
) -> None:
    """Store the trials and predictions of a cell that has no stored trial, as one compacted file.

    This is for results that were computed outside a sweep, such as simulated scores. It needs one write per
    cell, whereas `write_trial` and `compact_cell` need a write, a read and a deletion per trial.
    """
    trials_with_predictions = list(trials_with_predictions)
    compacted_file = get_cell_directory(run, trials_with_predictions[0][0].cell) / COMPACTED_FILE_NAME
    _write_rows(
        compacted_file,
        [_serialize_trial(trial, predictions) for trial, predictions in trials_with_predictions],
    )


def read_trials(run: StoragePath) -> list[Trial]:
    """Return every stored trial once. A trial that failed and later succeeded has the status `done`."""
    files_by_directory = defaultdict(list)
    for file in _list_trial_files(RunLayout(run).trials_directory):
        files_by_directory[file.parent].append(file)
    with ThreadPoolExecutor(IO_THREAD_COUNT) as pool:
        rows_by_cell = pool.map(
            lambda files: _read_unique_rows(files, _COLUMNS_WITHOUT_PREDICTIONS), files_by_directory.values()
        )
        return [_deserialize_trial(row) for rows in rows_by_cell for row in rows]


def read_completed_trial(run: StoragePath, planned_trial: Trial) -> Trial | None:
    """Return the completed trial in the fragment file of `planned_trial`, or None if no such file exists."""
    file = _get_fragment_file(run, planned_trial, "done")
    return _deserialize_trial(_read_rows(file, _COLUMNS_WITHOUT_PREDICTIONS)[0]) if file.exists() else None


def read_predictions(run: StoragePath, trials: Collection[Trial]) -> list[NDArray[Any]]:
    """Return the predictions [epoch_count, dev_row_count, ...] of each of `trials`, which must be done.

    Each call reads whole cells, so pass all the trials of a cell together.
    """
    predictions_by_id = {
        row["id"]: row["predictions"]
        for cell in {trial.cell for trial in trials}
        for row in _read_unique_rows(
            _list_trial_files(get_cell_directory(run, cell)), ["id", "status", "predictions"]
        )
    }
    return [np.load(io.BytesIO(predictions_by_id[trial.id]), allow_pickle=False) for trial in trials]


def compact_cell(run: StoragePath, cell: SweepCell) -> None:
    """Merge the files of `cell` into one file. An interruption at any point loses no trial."""
    compacted_file = get_cell_directory(run, cell) / COMPACTED_FILE_NAME
    files = _list_trial_files(compacted_file.parent)
    if fragment_files := [file for file in files if file != compacted_file]:
        _write_rows(compacted_file, _read_unique_rows(files, TRIAL_SCHEMA.names))
        with ThreadPoolExecutor(IO_THREAD_COUNT) as pool:
            list(pool.map(StoragePath.delete, fragment_files))


def list_uncompacted_cells(run: StoragePath) -> set[str]:
    """Return `SweepCell.path` of each cell that has fragment files."""
    trials_directory = RunLayout(run).trials_directory
    fragment_files = (
        file for file in _list_trial_files(trials_directory) if file.name != COMPACTED_FILE_NAME
    )
    return {file.parent.path[len(trials_directory.path) + 1 :] for file in fragment_files}


def _get_fragment_file(run: StoragePath, trial: Trial, status: str) -> StoragePath:
    return get_cell_directory(run, trial.cell) / f"{status}-{trial.id}.parquet"


def _list_trial_files(directory: StoragePath) -> list[StoragePath]:
    return [file for file in directory.list_files(recursive=True) if TRIAL_FILE_PATTERN.fullmatch(file.name)]


def _read_unique_rows(files: list[StoragePath], columns: list[str]) -> list[TrialRow]:
    """Return one row per trial from the `files` of one cell. A `done` row replaces a `failed` row."""
    try:
        with ThreadPoolExecutor(IO_THREAD_COUNT) as pool:
            rows_by_file = pool.map(lambda file: _read_rows(file, columns), files)
            rows = [row for file_rows in rows_by_file for row in file_rows]
    except MissingFileError:  # the cell was compacted after it was listed
        return _read_unique_rows(_list_trial_files(files[0].parent), columns)
    rows_by_id = {row["id"]: row for row in sorted(rows, key=lambda row: row["status"] == "done")}
    return [rows_by_id[trial_id] for trial_id in sorted(rows_by_id)]


def _read_rows(file: StoragePath, columns: list[str]) -> list[TrialRow]:
    try:
        with file.filesystem.open_input_file(file.path) as stream:  # fetches only `columns`
            table = _parse_table(stream, columns)
    except _READ_ERRORS:
        content = file.read_bytes()  # retries during an outage, so a second failure means a corrupted file
        try:
            table = _parse_table(pa.BufferReader(content), columns)
        except _READ_ERRORS:
            table = pa.table({})
    format_version = int((table.schema.metadata or {}).get(b"format", FORMAT_VERSION))
    if format_version > FORMAT_VERSION:
        raise StorageError(
            f"{file} was written by a newer mcbert-ray: its format version is {format_version}, but the "
            f"maximum supported version is {FORMAT_VERSION}. Upgrade mcbert-ray."
        )
    if set(columns) - set(table.column_names) - _OPTIONAL_COLUMNS:
        raise CorruptedFileError.from_file(file)
    return list(table.to_pylist())


def _parse_table(stream: pa.NativeFile, columns: list[str]) -> pa.Table:
    parquet_file = pq.ParquetFile(stream, pre_buffer=True, page_checksum_verification=True)
    return parquet_file.read(columns, use_threads=False)


def _write_rows(file: StoragePath, rows: list[TrialRow]) -> None:
    buffer = io.BytesIO()
    table = pa.Table.from_pylist(rows, TRIAL_SCHEMA)
    write_options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    pq.write_table(table, buffer, compression="zstd", write_batch_size=16, **write_options)
    file.write_bytes(buffer.getbuffer())


def _serialize_trial(trial: Trial, predictions: NDArray[Any] | None) -> TrialRow:
    buffer = io.BytesIO()
    if predictions is not None:
        np.save(buffer, predictions, allow_pickle=False)
    return (
        {"id": trial.id, "predictions": buffer.getvalue()}
        | vars(trial)
        | vars(trial.cell)
        | to_flat_dict(trial.settings)
    )


def _deserialize_trial(row: TrialRow) -> Trial:
    def select_fields(dataclass_type: Any) -> dict[str, Any]:
        return {name: row[name] for name in dataclass_type.__dataclass_fields__ if name in row}

    row = row | {"warmup": Duration.parse(row["warmup"]), "scores": tuple(row["scores"])}
    cell = SweepCell(**select_fields(SweepCell))
    return Trial(cell, Hyperparameters(**select_fields(Hyperparameters)), **select_fields(Trial))
