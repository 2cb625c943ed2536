"""The report's last two sections: each model's compute cost, and each run's resolved settings."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import yaml

from mcbert_ray.analysis.stored_run import StoredRun
from mcbert_ray.report.multi_run import MultiRunReport
from mcbert_ray.storage.run_layout import CHECKPOINT_RECORD_NAME

# Reports are shared, so a URL is shown without its credentials and its query, which may be a signature.
_URL_SECRET_PATTERN = re.compile(r"(?<=://)[^/\s]*@|\?\S*")


@dataclass(frozen=True)
class ModelCost:
    pretrain_flops: float
    pretrain_seconds: Counter[str]  # by device type
    trial_count: int
    finetune_seconds: Counter[str]  # by device type


def sum_model_costs(report: MultiRunReport) -> dict[str, ModelCost]:
    """Return the cost of each model of `report` by display name, summed over its replicas and trials."""
    trials, costs = report.frames.trials, {}
    for display_name, source in report.models.items():
        pretrain_flops, pretrain_seconds = 0, Counter[str]()
        for curve in source.curves:
            pretrain_flops += max(
                (point["flops"] for point in curve["train"] + curve["validation"]), default=0
            )
            pretrain_seconds += Counter({curve["device"]: curve["device_seconds"]})
        model_trials = trials[trials["model"] == display_name]
        device_seconds = model_trials["seconds"] / model_trials["runs_per_device"]
        finetune_seconds = +Counter(device_seconds.groupby(model_trials["device"]).sum().to_dict())
        costs[display_name] = ModelCost(pretrain_flops, pretrain_seconds, len(model_trials), finetune_seconds)
    return costs


def format_settings(run: StoredRun) -> str:
    """Return the experiment of `run` as YAML with resolved values.

    Settings that all trained models share are listed under `pretrain`.
    """
    settings = run.experiment.model_dump(mode="json")
    settings_by_model = {
        model: _resolve_model_settings(run, model, model_settings)
        for model, model_settings in settings["models"].items()
    }
    trained_model_settings = [settings_by_model[model] for model in run.experiment.trained_models]
    settings["pretrain"] = common_settings = {
        key: trained_model_settings[0].get(key)
        for key in settings["pretrain"]
        if trained_model_settings
        and all(
            model_settings.get(key) == trained_model_settings[0].get(key)
            for model_settings in trained_model_settings
        )
    }
    settings["models"] = {
        model: {key: value for key, value in model_settings.items() if key not in common_settings}
        for model, model_settings in settings_by_model.items()
    }
    return yaml.safe_dump(
        _sanitize_value(settings), sort_keys=False, allow_unicode=True, default_flow_style=None
    )


def _resolve_model_settings(run: StoredRun, model: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` updated with the resolved values and the provenance in a checkpoint of `model`."""
    checkpoint_files = run.layout.get_replica_checkpoints_directory(model).list_files(recursive=True)
    record_file = next((file for file in checkpoint_files if file.name == CHECKPOINT_RECORD_NAME), None)
    record = record_file.read_record() if record_file else {}
    if settings.get("init_from"):  # the parent's size applies, even if no record stores that size
        settings = settings | {"size": None}
    provenance = {key: record[key] for key in ("origin", "parent", "randomly_initialized") if key in record}
    return {**settings, **record.get("resolved", {}), **provenance}


def _sanitize_value(value: Any) -> Any:
    """Return the JSON `value` without keys that are None and without secrets in URLs."""
    if isinstance(value, dict):
        return {key: _sanitize_value(child) for key, child in value.items() if child is not None}
    if isinstance(value, list):
        return [_sanitize_value(child) for child in value]
    return _URL_SECRET_PATTERN.sub("", value) if isinstance(value, str) and "://" in value else value
