"""Match the files that contain the dev rows of an experiment's tasks, which no corpus source may read."""

import re

from mcbert_ray.config.experiment import Experiment
from mcbert_ray.config.tasks import TaskConfig
from mcbert_ray.storage.path import StoragePath


def attach_dev_files(experiment: Experiment) -> Experiment:
    """Return a copy of `experiment` whose corpus sources match its dev files in `is_dev_file`."""
    corpus, sweep = experiment.corpus, experiment.sweep
    if corpus is None or sweep is None:
        return experiment
    pattern = "|".join(_build_dev_file_pattern(task, sweep.data) for task in sweep.tasks)
    sources = [source.with_dev_files(re.compile(pattern)) for source in corpus.sources]
    return experiment.model_copy(update={"corpus": corpus.model_copy(update={"sources": sources})})


def _build_dev_file_pattern(task: TaskConfig, glue_directory: str) -> str:
    """Return a regular expression for the full paths of the files that contain the dev rows of `task`.

    Without `task.dev`, the dev rows come from `task.train`. A GLUE task's files are in `glue_directory`.
    """
    if path := task.dev or task.train:
        return re.escape(str(StoragePath.parse(path))).replace(r"\*", "[^/]*")
    # Besides the dev file, a directory such as SST-2/ has the original dataset, which includes the dev rows.
    directory_pattern = f"{re.escape(str(StoragePath.parse(glue_directory)))}/(?i:{'-?'.join(task.name)})"
    return rf"{directory_pattern}/(?!train(?:\.tsv|-[^/]*\.parquet)$).*"
