"""The built-in objectives: their import paths and requirements. This module does not import torch."""

from dataclasses import dataclass

UNTRAINED_NAME = "untrained"


@dataclass(frozen=True)
class ObjectiveSpec:
    """The import paths and the requirements of a built-in objective.

    `class_path` and `flops_path` are `module:name`, relative to `mcbert_ray.objectives`, and are imported on
    first use.
    """

    class_path: str
    flops_path: str
    has_controller: bool = False
    requires_segments: bool = False  # needs segment embeddings, which ModernBERT lacks
    samples_candidates: bool = False  # samples `pretrain.candidates` distinct tokens per position
    uses_recipe_mask_rate: bool = False  # if False, the default mask rate is 15% under every recipe


OBJECTIVE_SPECS = {
    "roberta": ObjectiveSpec("roberta:Roberta", "flops:count_roberta_flops", uses_recipe_mask_rate=True),
    "bert": ObjectiveSpec("bert:Bert", "flops:count_bert_flops", requires_segments=True),
    "electra": ObjectiveSpec("electra:Electra", "flops:count_electra_flops", has_controller=True),
    "electra-sample": ObjectiveSpec(
        "electra:ElectraSample", "flops:count_electra_sample_flops", has_controller=True
    ),
    "electra-complex": ObjectiveSpec(
        "electra:ElectraComplex", "flops:count_electra_complex_flops", has_controller=True
    ),
    "mcbert": ObjectiveSpec(
        "mcbert:McBert", "flops:count_mcbert_flops", has_controller=True, samples_candidates=True
    ),
    UNTRAINED_NAME: ObjectiveSpec("roberta:Roberta", "flops:count_roberta_flops"),
}
