"""`mcbert submission`: one checkpoint's predictions on GLUE's test sets, as a zip for GLUE's server."""

import io
import zipfile
from collections.abc import Mapping, Sequence

from mcbert_ray.analysis.stored_run import StoredRun
from mcbert_ray.errors import McbertError
from mcbert_ray.export.retrain import RetrainedTrial, retrain_best_trial
from mcbert_ray.export.selection import list_best_configurations, select_best_checkpoint
from mcbert_ray.finetune.prediction import predict_outputs
from mcbert_ray.progress import Progress
from mcbert_ray.storage.digests import compute_content_digests
from mcbert_ray.storage.fingerprint import compute_fingerprint
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import TOKENIZER_NAME
from mcbert_ray.tasks.examples import Examples
from mcbert_ray.tasks.readers.glue import (
    GLUE_TASK_SPECS,
    STSB_MAX_SCORE,
    find_split_files,
    read_unlabeled_examples,
)
from mcbert_ray.tasks.tokenization import load_tokenizer, tokenize_examples

WNLI_ROW_COUNT, WNLI_MAJORITY_LABEL = 146, "0"
_COMMENT_PREFIX = b"mcbert-ray "
_TASKS_WITH_CLASS_NAMES = ("mnli", "qnli", "rte")  # the remaining tasks use class indices
# By the server's file name: the fine-tuning task, then the test set's location in each of GLUE's layouts.
_TEST_SETS = {
    **{
        glue_task.directory_name: (task, task, "test", f"{glue_task.directory_name}/test.tsv")
        for task, glue_task in GLUE_TASK_SPECS.items()
        if not glue_task.group_names
    },
    "MNLI-m": ("mnli", "mnli", "test_matched", "MNLI/test_matched.tsv"),
    "MNLI-mm": ("mnli", "mnli", "test_mismatched", "MNLI/test_mismatched.tsv"),
    "AX": ("mnli", "ax", "test", "diagnostic/diagnostic.tsv"),
}


def write_submission(
    run: StoragePath,
    model_filter: str | None = None,
    budget_filter: str | None = None,
    output_file: StoragePath | None = None,
    data_directory: StoragePath | None = None,
    allow_partial: bool = False,
) -> StoragePath:
    """Retrain one checkpoint on each task, write its test predictions, and return the zip's path.

    The best checkpoint of `run` that matches `model_filter` and `budget_filter` is used. `output_file`
    defaults to `submission.zip` in `run`. `data_directory` contains the test sets, and defaults to
    `sweep.data`. With `allow_partial`, tasks and test sets may be missing.
    """
    stored_run = StoredRun.from_directory(run)
    default_file = stored_run.layout.submission_file
    output_file = output_file or default_file
    best_configurations = list_best_configurations(stored_run, model=model_filter, budget=budget_filter)
    trials_by_task = select_best_checkpoint(
        trials for trials in best_configurations if trials[0].cell.task in GLUE_TASK_SPECS
    )
    if not trials_by_task:
        raise McbertError(f"{run} has no finished trial on a GLUE task; add GLUE tasks to sweep.tasks")
    if not output_file.name.endswith(".zip") or (
        output_file.exists() and not output_file.get_file_info().is_file
    ):
        raise McbertError(f"--output: {output_file} must be a file path that ends in .zip")
    if output_file != default_file and output_file.exists() and not _is_unedited_submission(output_file):
        raise McbertError(
            f"--output: {output_file} would be overwritten, but mcbert-ray did not write it, or it "
            "was edited later. Move the file, or change --output."
        )
    output_file.parent.validate_writable()
    test_sets, missing_description = _read_test_sets(
        data_directory or StoragePath.parse(stored_run.sweep_config.data), list(trials_by_task)
    )
    if missing_description and not allow_partial:
        raise McbertError(
            f"GLUE's server requires predictions for every task, but {missing_description}; "
            "add the missing trials and test files, or pass --partial"
        )
    predictions_by_file: dict[str, Sequence[str]] = {"WNLI": [WNLI_MAJORITY_LABEL] * WNLI_ROW_COUNT}
    with Progress() as progress:
        for task, examples_by_file in test_sets.items():
            retrained_trial = retrain_best_trial(stored_run, trials_by_task[task], progress)
            predictions_by_file |= {
                file_name: _predict_labels(retrained_trial, examples)
                for file_name, examples in examples_by_file.items()
            }
            progress.log(
                f"{retrained_trial}" + " (trained on a subset)" * retrained_trial.task_data.record.subset
            )
        output_file.parent.delete_temporary_files(recursive=False)
        output_file.write_bytes(_build_zip(predictions_by_file))
        if missing_description:
            progress.warn(f"GLUE's server will reject this zip: {missing_description}")
        progress.log(f"WNLI is not predicted: each row has the majority class.\nSubmission: {output_file}")
    return output_file


def _read_test_sets(
    data_directory: StoragePath, finished_tasks: Sequence[str]
) -> tuple[dict[str, dict[str, Examples]], str]:
    """Return the test sets of `finished_tasks` in `data_directory`, and a description of missing inputs.

    The test sets are keyed by task, and then by the server's file name.
    """
    test_sets: dict[str, dict[str, Examples]] = {}
    missing_file_names = []
    for file_name, (task, *source_locations) in _TEST_SETS.items():
        if task in finished_tasks and (files := find_split_files(data_directory, *source_locations)):
            test_sets.setdefault(task, {})[file_name] = read_unlabeled_examples(task, files)
        elif task in finished_tasks:
            missing_file_names.append(file_name)
    unfinished_tasks = [task for task in GLUE_TASK_SPECS if task not in finished_tasks]
    problems = [f"no trial has finished on {', '.join(unfinished_tasks)}"] * bool(unfinished_tasks)
    problems += [f"{data_directory} has no test file for {', '.join(missing_file_names)}"] * bool(
        missing_file_names
    )
    return test_sets, ", and ".join(problems)


def _predict_labels(retrained_trial: RetrainedTrial, examples: Examples) -> list[str]:
    task_data = retrained_trial.task_data
    tokenizer = load_tokenizer((retrained_trial.checkpoint_directory / TOKENIZER_NAME).read_bytes())
    tokenized_examples, _ = tokenize_examples(examples, task_data.kind, tokenizer, retrained_trial.max_length)
    predictions = task_data.decode_predictions(
        predict_outputs(retrained_trial.model, tokenized_examples, task_data.logit_count)
    )
    if task_data.kind == "regression":
        return [f"{prediction:.3f}" for prediction in predictions.clip(0, STSB_MAX_SCORE)]
    if task_data.record.name in _TASKS_WITH_CLASS_NAMES:
        return [task_data.evaluator.classes[class_index] for class_index in predictions]
    return [str(class_index) for class_index in predictions]


def _build_zip(predictions_by_file: dict[str, Sequence[str]]) -> bytes:
    members = {}
    for file_name, labels in sorted(predictions_by_file.items()):
        rows = (f"{index}\t{label}\n" for index, label in enumerate(labels))
        members[f"{file_name}.tsv"] = ("index\tprediction\n" + "".join(rows)).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.comment = _build_comment(members)
        for file_name, member in members.items():
            archive.writestr(file_name, member)
    return buffer.getvalue()


def _build_comment(members: Mapping[str, bytes]) -> bytes:
    """Return the archive comment that identifies a zip of `members` as this command's output."""
    return _COMMENT_PREFIX + compute_fingerprint(compute_content_digests(members)).encode()


def _is_unedited_submission(file: StoragePath) -> bool:
    with file.call_with_retry("read", lambda filesystem: filesystem.open_input_file(file.path)) as stream:
        try:
            archive = zipfile.ZipFile(stream)
            if not archive.comment.startswith(_COMMENT_PREFIX):
                return False
            return archive.comment == _build_comment(
                {name: archive.read(name) for name in archive.namelist()}
            )
        except (zipfile.BadZipFile, OSError, ValueError):
            return False
