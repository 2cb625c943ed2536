from dataclasses import replace

import pytest

from mcbert_ray.config.load import load_experiment
from mcbert_ray.model.architecture import RotaryAttention
from mcbert_ray.objectives import flops
from mcbert_ray.pretrain.store import create_expected_plans

TOKENS_PER_STEP, HIDDEN_SIZE, MASKED_FRACTION = 256 * 512, 768, 80 / 512


def create_base_plan(tmp_path, vocab_size=32768, **model_settings):
    [plan] = create_expected_plans(
        load_experiment(
            {
                "name": "flops",
                "storage": str(tmp_path),
                "corpus": {"sources": "text", "vocab_size": vocab_size},
                "pretrain": {"flops": 5e19, "checkpoints": ["4%", "100%"]},
                "models": {"model": model_settings},
            }
        )
    )
    return plan


@pytest.mark.parametrize(
    ("objective", "flops_at_vocab_30522", "flops_at_vocab_32768", "checkpoint_steps"),
    [
        ("roberta", 64_283_351_040_000, 65_329_660_166_144, [30_614, 765_349]),
        ("electra", 83_871_303_319_552, 85_821_971_496_960, [23_304, 582_601]),
        ("mcbert", 89_129_007_374_336, 91_462_940_753_920, [21_867, 546_669]),
    ],
)
def test_base_model_flops_match_documented_values(
    tmp_path, objective, flops_at_vocab_30522, flops_at_vocab_32768, checkpoint_steps
):
    assert create_base_plan(tmp_path, 30522, objective=objective).flops_per_step == flops_at_vocab_30522
    plan = create_base_plan(tmp_path, objective=objective)
    assert plan.flops_per_step == flops_at_vocab_32768
    assert [plan.get_checkpoint_step(checkpoint) for checkpoint in plan.checkpoints] == checkpoint_steps


def count_token_head_flops(logit_count):
    return 2 * HIDDEN_SIZE * logit_count + 2 * HIDDEN_SIZE * HIDDEN_SIZE + 14 * HIDDEN_SIZE + 7 * logit_count


BINARY_HEAD_FLOPS = 2 * HIDDEN_SIZE * HIDDEN_SIZE + 11 * HIDDEN_SIZE


@pytest.mark.parametrize(
    ("model_settings", "base_objective", "extra_flops"),
    [
        ({"objective": "electra-sample"}, "electra", -TOKENS_PER_STEP * BINARY_HEAD_FLOPS),
        (
            {"objective": "electra-complex"},
            "electra",
            2 * TOKENS_PER_STEP * (count_token_head_flops(32768) - BINARY_HEAD_FLOPS),
        ),
        (
            {"objective": "mcbert", "candidates": 100},
            "mcbert",
            2 * TOKENS_PER_STEP * (count_token_head_flops(100) - count_token_head_flops(10)),
        ),
        ({"objective": "bert"}, "roberta", 2 * 256 * BINARY_HEAD_FLOPS),
        (
            {"objective": "roberta", "mask_rate": 0.3},
            "roberta",
            2 * TOKENS_PER_STEP * MASKED_FRACTION * count_token_head_flops(32768),
        ),
    ],
)
def test_variant_flops_differ_from_base_objective_by_head_flops(
    tmp_path, model_settings, base_objective, extra_flops
):
    assert (
        create_base_plan(tmp_path, **model_settings).flops_per_step
        == create_base_plan(tmp_path, objective=base_objective).flops_per_step + extra_flops
    )


def test_sliding_window_layer_counts_only_attended_tokens(tmp_path):
    setup = create_base_plan(tmp_path, objective="roberta", recipe="fast").setup
    assert [attention.window_radius for attention in setup.main.rotary] == [None, 24, 24] * 3 + [
        None,
        24,
        None,
    ]
    full_attention_architecture = replace(setup.main, rotary=(RotaryAttention(),) * 12)
    saved_flops = flops.network(setup, full_attention_architecture) - flops.network(setup, setup.main)
    assert saved_flops == 7 * (512 - 49) * (4 * HIDDEN_SIZE + 10 * 12)
