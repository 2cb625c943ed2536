"""The dev scores in Table 7 of the MC-BERT paper (arXiv 2006.05744), and which results are comparable."""

import numpy as np

from mcbert_ray.analysis.aggregation import ModelResult
from mcbert_ray.analysis.estimates import RESAMPLE_COUNT, ScoreEstimate, estimate_seed_mean
from mcbert_ray.analysis.stored_run import StoredRun
from mcbert_ray.config.pretrain import NAMED_SIZES, SizeConfig, TrainedModelConfig
from mcbert_ray.config.tasks import GLUE_TASK_NAMES

# CoLA, SST-2, MRPC, STS-B, QQP, MNLI matched and mismatched, QNLI, RTE
TABLE_7 = {
    ("roberta", "2e18"): (27.21, 87.58, 63.04, 80.62, 86.76, 76.93, 77.69, 85.22, 54.28),
    ("electra", "2e18"): (44.83, 87.72, 74.89, 83.50, 87.38, 77.48, 78.08, 85.75, 59.96),
    ("mcbert", "2e18"): (39.20, 88.50, 76.29, 83.54, 87.31, 77.68, 78.27, 85.63, 59.23),
    ("roberta", "4e18"): (42.23, 90.70, 71.22, 85.08, 88.15, 79.71, 79.78, 87.82, 57.72),
    ("electra", "4e18"): (58.15, 90.15, 80.75, 86.04, 88.64, 80.63, 80.93, 88.32, 64.62),
    ("mcbert", "4e18"): (53.28, 91.11, 80.91, 86.11, 88.51, 80.80, 80.95, 88.23, 66.85),
    ("roberta", "8e18"): (47.00, 91.56, 76.53, 86.22, 88.68, 81.36, 81.55, 88.98, 59.38),
    ("electra", "8e18"): (61.05, 91.56, 82.50, 87.37, 89.14, 82.32, 82.28, 89.90, 66.76),
    ("mcbert", "8e18"): (57.96, 91.96, 82.18, 86.93, 89.11, 82.04, 82.30, 89.46, 68.14),
    ("roberta", "1.6e19"): (50.69, 92.22, 78.30, 86.72, 89.13, 82.61, 82.41, 90.05, 61.03),
    ("electra", "1.6e19"): (61.49, 92.31, 84.12, 88.46, 89.57, 83.85, 83.87, 90.80, 67.51),
    ("mcbert", "1.6e19"): (59.20, 92.67, 83.98, 87.31, 89.37, 83.69, 83.58, 90.37, 70.85),
    ("roberta", "3.2e19"): (57.40, 93.08, 82.07, 87.72, 89.31, 84.40, 84.47, 91.04, 63.24),
    ("electra", "3.2e19"): (65.72, 92.82, 85.22, 88.79, 89.99, 85.42, 84.80, 91.31, 69.77),
    ("mcbert", "3.2e19"): (62.05, 92.41, 85.83, 88.23, 89.75, 85.11, 84.73, 91.15, 74.13),
    ("roberta", "5e19"): (57.41, 93.15, 83.22, 88.14, 89.24, 84.69, 84.63, 91.02, 63.10),
    ("electra", "5e19"): (64.33, 93.38, 84.88, 89.10, 89.96, 86.00, 85.29, 91.85, 70.80),
    ("mcbert", "5e19"): (62.10, 92.34, 85.96, 88.01, 89.65, 85.68, 85.24, 91.34, 74.96),
}
_PAPER_SIZE = SizeConfig.model_validate(NAMED_SIZES["base"])
_PAPER_LOSS_WEIGHTS = {"roberta": None, "electra": 50, "mcbert": 20}


def get_paper_task_scores(objective: str, budget: str) -> dict[str, float]:
    """Return the row of Table 7 for `objective` at `budget` by task, with the mean of MNLI's two scores."""
    *leading_scores, matched_score, mismatched_score, qnli_score, rte_score = TABLE_7[objective, budget]
    mnli_score = (matched_score + mismatched_score) / 2
    return dict(zip(GLUE_TASK_NAMES, (*leading_scores, mnli_score, qnli_score, rte_score), strict=True))


def get_paper_model_name(model: str) -> str:
    """Return the name under which the paper's scores appear beside those of `model`."""
    return f"{model} (published)"


def get_paper_result(run: StoredRun, model: str, budget: str, task: str) -> ModelResult | None:
    """Return the paper's result for `model` at `budget` on `task`, or None if `run`'s setup differs."""
    model_config = run.experiment.trained_models.get(model)
    if not (model_config and _is_paper_model(model_config) and _is_paper_run(run)):
        return None
    if (model_config.objective, budget) not in TABLE_7 or task not in GLUE_TASK_NAMES:
        return None
    if run.task_records[task].subset or run.task_records[task].max_length:
        return None
    score = get_paper_task_scores(model_config.objective, budget)[task]
    # The paper reports no variance, so its score counts as a single seed.
    estimate = estimate_seed_mean(np.array([score]), np.full((1, RESAMPLE_COUNT), score))
    return ModelResult(float(budget), {0: ScoreEstimate(estimate, None, 0)}, is_complete=True)


def _is_paper_run(run: StoredRun) -> bool:
    corpus_config = run.experiment.corpus
    return (
        corpus_config is not None
        and corpus_config.sequence_length == 512
        and any("wiki" in source.path.lower() for source in corpus_config.sources)
        and run.sweep_config.epochs == 10
        and run.sweep_config.search != "tpe"
        and not run.is_synthetic
    )


def _is_paper_model(model_config: TrainedModelConfig) -> bool:
    return (
        model_config.objective in _PAPER_LOSS_WEIGHTS
        and model_config.loss_weight in (None, _PAPER_LOSS_WEIGHTS[model_config.objective])
        and model_config.size.model_dump() == _PAPER_SIZE.model_dump()
        and model_config.recipe == "paper"
        and model_config.flops == 5e19
        and model_config.batch_size == 256
        and model_config.candidates == 10
        and model_config.init_from is None
    )
