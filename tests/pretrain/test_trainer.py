from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.stats
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mcbert_ray.checkpoints.conversion import read_checkpoint
from mcbert_ray.errors import McbertError
from mcbert_ray.pretrain import resume
from mcbert_ray.storage.run_layout import CURVE_NAME
from tests.model.parity import assert_matches_transformers_on_text
from tests.support import assert_identical_weights, create_small_experiment, prepare_plan, train_without_ray

OBJECTIVE_NAMES = ["roberta", "bert", "electra", "electra-sample", "electra-complex", "mcbert"]


def train_model(directory, objective_name, *overrides):
    plan = prepare_plan(create_small_experiment(directory, objective_name), *overrides)
    train_without_ray(plan)
    return plan


@pytest.mark.parametrize(
    ("objective_name", "recipe"),
    [(name, "paper") for name in OBJECTIVE_NAMES] + [("roberta", "fast"), ("mcbert", "fast")],
)
def test_training_lowers_loss_and_writes_checkpoints_that_transformers_loads(
    tmp_path, objective_name, recipe
):
    plan = train_model(
        tmp_path,
        objective_name,
        *(f"pretrain.recipe={recipe}", "pretrain.steps=30", "pretrain.checkpoints=[10, 30]"),
        "pretrain.size.layers=3",  # the fast recipe's middle layer has sliding-window attention
    )
    first_point, *_, last_point = (plan.directory / CURVE_NAME).read_record()["validation"]
    assert last_point["loss"] < first_point["loss"] and last_point["mlm"] < first_point["mlm"]
    for checkpoint, step in zip(plan.checkpoints, (10, 30), strict=True):
        assert checkpoint.read_record()["flops"] == step * plan.flops_per_step
        assert_matches_transformers_on_text(checkpoint.directory.path)
    for model_class in (
        transformers.AutoModelForTokenClassification,
        transformers.AutoModelForQuestionAnswering,
    ):
        _, loading_info = model_class.from_pretrained(checkpoint.directory.path, output_loading_info=True)
        assert all(
            name.startswith(("classifier", "qa_outputs", "head.")) for name in loading_info["missing_keys"]
        )
    assert len(transformers.pipeline("feature-extraction", checkpoint.directory.path)("Red fox.")[0][0]) == 16


@pytest.mark.parametrize(
    ("objective_name", "recipe"), [("roberta", "paper"), ("bert", "paper"), ("roberta", "fast")]
)
def test_mlm_checkpoint_works_in_fill_mask_pipeline(tmp_path, objective_name, recipe):
    plan = train_model(
        tmp_path,
        objective_name,
        *(f"pretrain.recipe={recipe}", "pretrain.steps=40", "pretrain.learning_rate=1e-2"),
    )
    directory = plan.checkpoints[0].directory.path
    assert not transformers.AutoModelForMaskedLM.from_pretrained(directory, output_loading_info=True)[1][
        "missing_keys"
    ]
    predictions = transformers.pipeline("fill-mask", directory)("The red [MASK] runs.")
    assert (
        sum(prediction["score"] for prediction in predictions)
        > 3 * len(predictions) / plan.setup.vocabulary.size
    )
    assert {prediction["sequence"].split()[0] for prediction in predictions} == {"the"}


def test_controller_starts_at_unigram_entropy_under_fast_recipe(tmp_path):
    initial_losses = {}
    for recipe in ("paper", "fast"):
        plan = train_model(tmp_path / recipe, "mcbert", f"pretrain.recipe={recipe}", "pretrain.steps=1")
        initial_losses[recipe] = (plan.directory / CURVE_NAME).read_record()["validation"][0]["mlm"]
    token_ids = np.concatenate(
        pq.read_table((plan.layout.corpus_directory / "train").path)["input_ids"].to_pylist()
    )
    entropy = scipy.stats.entropy(np.bincount(token_ids[~np.isin(token_ids, plan.setup.vocabulary.special)]))
    assert (
        initial_losses["fast"] == pytest.approx(entropy, abs=0.15) and initial_losses["paper"] > entropy + 1
    )


def test_electra_checkpoint_includes_discriminator_head(tmp_path):
    directory = train_model(tmp_path, "electra").checkpoints[0].directory.path
    _, loading_info = transformers.ElectraForPreTraining.from_pretrained(directory, output_loading_info=True)
    assert not loading_info["missing_keys"]


def test_tensorboard_events_include_train_and_validation_metrics(tmp_path):
    event_accumulator = EventAccumulator(train_model(tmp_path, "mcbert").directory.path).Reload()
    expected_tags = {
        "validation/loss",
        "validation/precision",
        "validation/recall",
        "train/tokens_per_second",
        "train/loss_scale",
    }
    assert expected_tags <= set(event_accumulator.Tags()["scalars"])
    assert [event.step for event in event_accumulator.Scalars("validation/loss")] == [0, 10, 12]


@pytest.mark.parametrize("recipe", ["paper", "fast"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_resumed_run_ends_with_identical_weights(tmp_path, precision, recipe):
    overrides = (
        f"pretrain.precision={precision}",
        f"pretrain.recipe={recipe}",
        "pretrain.dropout=0.1",
        "pretrain.steps=16",
    )
    uninterrupted_plan = train_model(tmp_path / "uninterrupted", "mcbert", *overrides)
    plan = prepare_plan(create_small_experiment(tmp_path / "resumed"), *overrides)
    assert train_without_ray(plan, stop_step=10)[-1]["step"] == 10
    assert train_without_ray(plan)[0]["step"] == 10
    assert_identical_weights(uninterrupted_plan.checkpoints[0].directory, plan.checkpoints[0].directory)


@pytest.mark.parametrize(
    "corrupt_content",
    [lambda content: content[:-100], lambda content: content[:-2000] + bytes(1000) + content[-1000:]],
)
def test_corrupted_resume_state_warns_and_falls_back_to_previous_state(tmp_path, corrupt_content):
    uninterrupted_plan = train_model(tmp_path / "uninterrupted", "mcbert", "pretrain.steps=24")
    plan = prepare_plan(create_small_experiment(tmp_path / "resumed"), "pretrain.steps=24")
    train_without_ray(plan, stop_step=10)
    train_without_ray(plan, stop_step=20)
    newest_file = resume.list_state_files(plan.resume_directory)[20]
    newest_file.write_bytes(corrupt_content(newest_file.read_bytes()))
    statuses = train_without_ray(plan)
    assert statuses[0]["step"] == 10 and str(newest_file) in statuses[0]["warnings"][0]
    assert_identical_weights(uninterrupted_plan.checkpoints[0].directory, plan.checkpoints[0].directory)


def test_corrupted_shard_raises_with_file_name(tmp_path):
    plan = prepare_plan(create_small_experiment(tmp_path))
    [shard_file] = (plan.layout.corpus_directory / "train").list_files()
    content = shard_file.read_bytes()
    shard_file.write_bytes(content[:500] + bytes(50) + content[550:])
    with pytest.raises(McbertError, match=shard_file.name):
        train_without_ray(plan)


def test_checkpoint_weights_are_independent_of_checkpoint_list(tmp_path):
    uninterrupted_plan = train_model(tmp_path / "uninterrupted", "electra", "pretrain.checkpoints=[5, 12]")
    short_plan = train_model(tmp_path / "short", "electra", "pretrain.checkpoints=[5]")
    assert_identical_weights(uninterrupted_plan.checkpoints[0].directory, short_plan.checkpoints[0].directory)
    extended_plan = train_model(tmp_path / "short", "electra", "pretrain.checkpoints=[3, 5, 12]")
    assert_identical_weights(
        uninterrupted_plan.checkpoints[1].directory, extended_plan.checkpoints[2].directory
    )


def test_checkpoint_added_before_newest_state_repeats_only_steps_up_to_that_checkpoint(tmp_path):
    uninterrupted_plan = train_model(
        tmp_path / "uninterrupted", "roberta", "pretrain.steps=24", "pretrain.checkpoints=[3, 24]"
    )
    train_without_ray(
        prepare_plan(settings := create_small_experiment(tmp_path, "roberta"), "pretrain.steps=24"),
        stop_step=20,
    )
    plan = prepare_plan(settings, "pretrain.steps=24", "pretrain.checkpoints=[3, 24]")
    assert [status["step"] for status in train_without_ray(plan)] == [0, 1, 2, 3, 20, 21, 22, 23, 24]
    for expected_checkpoint, actual_checkpoint in zip(
        uninterrupted_plan.checkpoints, plan.checkpoints, strict=True
    ):
        assert_identical_weights(expected_checkpoint.directory, actual_checkpoint.directory)


def test_changed_corpus_with_trained_model_raises(tmp_path):
    train_model(tmp_path, "roberta").layout.corpus_directory.delete()
    with pytest.raises(McbertError, match="trained on another corpus"):
        prepare_plan(
            create_small_experiment(tmp_path, "roberta"),
            "corpus.vocab_size=50",
            "models.new.objective=electra",
        )


def test_diverged_run_raises_and_keeps_last_finite_state(tmp_path):
    (tmp_path / "diverging.py").write_text(
        "import torch\n"
        "from mcbert_ray.objectives.flops import count_roberta_flops as flops\n"
        "from mcbert_ray.objectives.roberta import Roberta\n"
        "class OBJECTIVE(Roberta):\n"
        "    step_count = 0\n"
        "    def forward(self, batch):\n"
        "        self.step_count += self.training\n"
        "        return {'mlm': super().forward(batch)['mlm'] * (1 if self.step_count < 8 else torch.nan)}\n"
    )
    settings = create_small_experiment(tmp_path, str(tmp_path / "diverging.py"))
    plan = prepare_plan(settings, "pretrain.steps=200", "pretrain.checkpoints=[5, 200]")
    with pytest.raises(McbertError, match="model diverged"):
        train_without_ray(plan)
    step, state = resume.read_newest_state(plan.resume_directory, 200, pytest.fail)
    assert step == 5 and all(tensor.isfinite().all() for tensor in state.values())
    assert [checkpoint.is_complete() for checkpoint in plan.checkpoints] == [True, False]


@pytest.mark.parametrize(
    "override", ["pretrain.learning_rate=0.1", "pretrain.size.width=32", "pretrain.seed=3"]
)
def test_changed_setting_raises_with_key_name(tmp_path, override):
    train_model(tmp_path, "roberta")
    with pytest.raises(McbertError, match="models.model." + override.split("=")[0].removeprefix("pretrain.")):
        prepare_plan(create_small_experiment(tmp_path, "roberta"), override)


@pytest.mark.parametrize("objective_name", ["roberta", "bert", "electra", "mcbert"])
def test_init_from_keeps_parent_weights_and_tokenizer(tmp_path, objective_name):
    parent_directory = Path(train_model(tmp_path / "parent", "roberta").checkpoints[0].directory.path)
    settings = create_small_experiment(tmp_path / "descendant", objective_name)
    settings["corpus"].pop("vocab_size")
    settings["pretrain"] |= {"size": "tiny", "init_from": str(parent_directory), "learning_rate": 1e-7}
    train_without_ray(plan := prepare_plan(settings))
    parent_weights, trained_weights = (
        read_checkpoint(Path(directory))[1]
        for directory in (parent_directory, plan.checkpoints[0].directory.path)
    )
    for name in (name for name in parent_weights if name.startswith("encoder.")):
        torch.testing.assert_close(trained_weights[name], parent_weights[name], atol=1e-5, rtol=0)
    assert_matches_transformers_on_text(plan.checkpoints[0].directory.path)
    tokenizers = [
        transformers.AutoTokenizer.from_pretrained(directory)
        for directory in (parent_directory, plan.checkpoints[0].directory.path)
    ]
    assert tokenizers[0].get_vocab() == tokenizers[1].get_vocab()


CUSTOM_CONTROLLED_OBJECTIVE = """
import torch.nn.functional as F
from mcbert_ray.model.heads import BinaryHead
from mcbert_ray.objectives.controller import Controlled
from mcbert_ray.objectives.flops import count_electra_flops as flops

class OBJECTIVE(Controlled):
    main_loss = "replaced"

    def __init__(self, setup):
        super().__init__(setup)
        self.binary_head = BinaryHead(setup.main.width)

    def forward(self, batch):
        corruption = self.corrupt(batch)
        logits = self.binary_head(self.encoder(batch.tokens(corruption.ids))).view_as(batch.ids)
        losses = F.binary_cross_entropy_with_logits(logits, corruption.replaced.float(), reduction="none")
        return self.collect_metric_sums(batch, corruption, losses.where(batch.real, 0).sum(), logits > 0)
"""


def test_custom_controlled_subclass_trains_like_built_in_objective(tmp_path):
    (objective_file := tmp_path / "custom.py").write_text(CUSTOM_CONTROLLED_OBJECTIVE)
    built_in_plan = train_model(tmp_path / "built-in", "electra", "pretrain.recipe=fast")
    custom_plan = train_model(tmp_path / "custom", str(objective_file), "pretrain.recipe=fast")
    assert custom_plan.flops_per_step == built_in_plan.flops_per_step
    assert_identical_weights(built_in_plan.checkpoints[0].directory, custom_plan.checkpoints[0].directory)
