"""Recovery instructions for each corrupted file of a run. They state the cost, and never delete a file."""

from pathlib import PurePosixPath

_REGENERATE_INSTRUCTIONS = "Move it out of the run, and the next run writes it again."
_COPY_MODEL_INSTRUCTIONS = (
    "Restore it from a backup, or move its directory out of the run: the next run copies it again."
)
_PREPARE_INSTRUCTIONS = (
    "Restore it from a backup. Or, if corpus.sources still has the same text, move the run's corpus/ "
    "directory out of the run, and keep it until `mcbert prepare` has reproduced it."
)
_READ_TASK_INSTRUCTIONS = (
    "Restore it from a backup. Or, if the task's source files are unchanged, move its directory under tasks/ "
    "out of the run: the next run reads the task again, and keeps its trials."
)
# The first pattern that matches the end of the path applies.
_INSTRUCTIONS_BY_PATTERN = {
    "checkpoints/*/published/*": _COPY_MODEL_INSTRUCTIONS,
    "init_from/*/*": _COPY_MODEL_INSTRUCTIONS,
    "checkpoints/*/*/*": (
        "Restore it from a backup. Otherwise move its directory out of the run: the next run then pre-trains "
        "this checkpoint again, from step 0 unless a resume state at or before its step exists."
    ),
    "tasks/*/encoded/*/*": "Move its directory out of the run, and the next run tokenizes the task again.",
    "tasks/*/*": _READ_TASK_INSTRUCTIONS,
    "trials/*/*/*/*/*.parquet": (
        "Restore it from a backup. Otherwise move it out of the run: the next run then repeats its trials."
    ),
    "search/*/settings.json": "Restore it from a backup, or give the model a new name to search again.",
    "search/*/trials/*.json": (
        "Restore it from a backup. If the model is not pre-trained yet, you can instead move it out of the "
        "run: the next run then replaces that trial."
    ),
    "pretraining/*/curve.json": (
        "Restore it from a backup. Otherwise move it out of the run: pre-training still resumes, but the "
        "report then lacks the model's earlier losses, cost and health checks."
    ),
    "corpus/unfinished/*": _REGENERATE_INSTRUCTIONS,
    "corpus/unfinished/*/*": _REGENERATE_INSTRUCTIONS,
    "corpus/*": _PREPARE_INSTRUCTIONS,
    "corpus/*/*.parquet": _PREPARE_INSTRUCTIONS,
    "drivers/*": _REGENERATE_INSTRUCTIONS,
    "experiment.json": "Restore it from a backup, or move it out of the run and start the run again.",
    "status.json": (
        "Restore it from a backup. Otherwise move it out of the run: no work is lost, but the hours that "
        "count toward max_gpu_hours restart at 0."
    ),
}


def get_recovery_instructions(path: str) -> str:
    """Return the instructions to append to an error about the corrupted or missing file at `path`."""
    matching_instructions = (
        instructions
        for pattern, instructions in _INSTRUCTIONS_BY_PATTERN.items()
        if PurePosixPath(path).match(pattern)
    )
    return next(matching_instructions, "Restore it from a backup.")
