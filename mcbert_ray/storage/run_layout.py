"""The paths in a run's directory that more than one module uses, as listed in docs/architecture.md."""

from contextlib import suppress
from dataclasses import dataclass

from mcbert_ray.storage.path import CorruptedFileError, StoragePath, UnrecognizedRecordError

# File names inside the directories below.
CHECKPOINT_RECORD_NAME = "checkpoint.json"
MODEL_CONFIG_NAME = "config.json"
TOKENIZER_NAME, TOKENIZER_CONFIG_NAME = "tokenizer.json", "tokenizer_config.json"
MANIFEST_NAME = "manifest.json"
SETTINGS_NAME = "settings.json"
CURVE_NAME = "curve.json"
RESUME_DIRECTORY_NAME = "resume"
TASK_RECORD_NAME, ENCODED_RECORD_NAME = "task.json", "encoded.json"


@dataclass(frozen=True)
class RunLayout:
    """The paths under `root`, which is `<storage>/<name>`. A replica is one pre-training seed of a model."""

    root: StoragePath

    @property
    def experiment_file(self) -> StoragePath:
        return self.root / "experiment.json"

    @property
    def status_file(self) -> StoragePath:
        return self.root / "status.json"

    @property
    def start_marker_file(self) -> StoragePath:
        return self.root / "starting.json"

    @property
    def drivers_directory(self) -> StoragePath:
        return self.root / "drivers"

    @property
    def synthetic_directory(self) -> StoragePath:
        return self.root / "synthetic"

    @property
    def synthetic_record_file(self) -> StoragePath:
        return self.synthetic_directory / "written.json"

    @property
    def corpus_directory(self) -> StoragePath:
        return self.root / "corpus"

    @property
    def manifest_file(self) -> StoragePath:
        return self.corpus_directory / MANIFEST_NAME

    @property
    def trials_directory(self) -> StoragePath:
        return self.root / "trials"

    @property
    def compile_cache_directory(self) -> StoragePath:
        return self.root / "compiled"

    @property
    def digests_directory(self) -> StoragePath:
        return self.root / "digests"

    @property
    def export_directory(self) -> StoragePath:
        return self.root / "export"

    @property
    def submission_file(self) -> StoragePath:
        return self.root / "submission.zip"

    @property
    def report_file(self) -> StoragePath:
        return self.root / "report.html"

    def get_replica_checkpoints_directory(self, replica_name: str) -> StoragePath:
        return self.root / "checkpoints" / replica_name

    def get_checkpoint_directory(self, replica_name: str, budget: str) -> StoragePath:
        return self.get_replica_checkpoints_directory(replica_name) / budget

    def get_pretraining_directory(self, replica_name: str) -> StoragePath:
        return self.root / "pretraining" / replica_name

    def get_search_directory(self, model_name: str) -> StoragePath:
        return self.root / "search" / model_name

    def get_initial_model_directory(self, model_name: str) -> StoragePath:
        """Return the directory of the run's copy of the `init_from` checkpoint of `model_name`."""
        return self.root / "init_from" / model_name

    def get_task_directory(self, task_name: str) -> StoragePath:
        return self.root / "tasks" / task_name

    def get_tune_directory(self, cell_name: str) -> StoragePath:
        return self.root / "tune" / cell_name

    def get_study_file(self, cell_name: str) -> StoragePath:
        return self.root / "optuna" / f"{cell_name}.log"

    def is_run_directory(self) -> bool:
        """Return whether `root` holds a run. One valid record suffices, since others may be corrupted."""
        required_keys = {
            self.experiment_file: {"experiment"},
            self.status_file: {"state", "activities"},
            self.manifest_file: {"fingerprint", "vocabulary"},
            self.synthetic_record_file: set(),
            self.start_marker_file: {"mcbert_ray"},
        }
        for file, keys in required_keys.items():
            with suppress(CorruptedFileError, UnrecognizedRecordError):
                if file.exists() and keys <= file.read_record().keys():
                    return True
        return False
