import random
from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcbert_ray.config.load import load_experiment
from mcbert_ray.config.sweep import SweepProtocol
from mcbert_ray.errors import McbertError
from mcbert_ray.sweep.queries import filter_trials, get_best_configuration
from mcbert_ray.sweep.space import get_search_name, list_grid_configurations
from mcbert_ray.sweep.strategies import compute_max_trial_count, get_next_round
from tests.sweep.fakes import create_completed_trial, mark_trial_failed, simulate_search

PAPER_PROTOCOL = SweepProtocol()
TPE_OPTIONS = {"search": "tpe", "seeds": 3}


@st.composite
def generate_race_protocols(draw):
    learning_rate_count, seed_count = draw(st.integers(1, 8)), draw(st.integers(1, 10))
    batch_sizes = draw(st.sampled_from([[16], [16, 32]]))
    min_trial_count = learning_rate_count * len(batch_sizes) + seed_count - 1
    race_trial_count = draw(st.none() | st.integers(min_trial_count, min_trial_count + 60))
    return SweepProtocol(
        learning_rates=PAPER_PROTOCOL.learning_rates[:learning_rate_count],
        batch_sizes=batch_sizes,
        seeds=seed_count,
        race_runs=race_trial_count,
    )


def create_coarse_scorer(salt):
    """Return a score function, seeded by `salt`, with 4 distinct values so that ties are common."""
    return lambda hyperparameters: random.Random(repr((salt, hyperparameters))).choice([0.1, 0.2, 0.3, 50])


def count_hyperparameters(trials):
    return Counter(trial.settings for trial in trials)


def test_grid_runs_every_configuration_with_every_seed_once():
    trial_counts = count_hyperparameters(simulate_search(SweepProtocol(search="grid")))
    assert len(trial_counts) == 160 and set(trial_counts.values()) == {1}
    expected_combinations = set(product(PAPER_PROTOCOL.learning_rates, (16, 32), range(10)))
    assert {
        (hyperparameters.learning_rate, hyperparameters.batch_size, hyperparameters.seed)
        for hyperparameters in trial_counts
    } == expected_combinations


def test_race_on_paper_grid_takes_40_trials_and_finds_best_learning_rate():
    trials = simulate_search(PAPER_PROTOCOL)
    assert len(trials) == compute_max_trial_count(PAPER_PROTOCOL) == 40
    assert [trial.settings.seed for trial in get_best_configuration(trials)] == list(range(10))
    assert get_best_configuration(trials)[0].settings.learning_rate == 3e-5


def test_race_with_equal_scores_uses_exact_trial_budget_and_selects_lowest_learning_rate():
    trials = simulate_search(PAPER_PROTOCOL, lambda hyperparameters: 50)
    assert len(trials) == 40
    expected_configuration = list_grid_configurations(PAPER_PROTOCOL)[0]
    assert [trial.configuration for trial in get_best_configuration(trials)] == [expected_configuration] * 10


def test_race_selects_second_configuration_if_first_diverges_on_late_seed():
    def compute_score(hyperparameters):
        if hyperparameters.learning_rate == 8e-5 and hyperparameters.batch_size == 16:
            return 0 if hyperparameters.seed == 9 else 85
        return 80 + hyperparameters.learning_rate

    best_trials = get_best_configuration(simulate_search(PAPER_PROTOCOL, compute_score))
    assert len(best_trials) == 10 and min(trial.score for trial in best_trials) > 80


@given(generate_race_protocols(), st.integers())
def test_race_uses_exact_trial_budget_and_runs_best_configuration_with_every_seed(protocol, salt):
    trials = simulate_search(protocol, create_coarse_scorer(salt))
    assert len(count_hyperparameters(trials)) == len(trials) == compute_max_trial_count(protocol)
    assert len(trials) <= (protocol.race_runs or 40)
    first_rung = {trial.settings for trial in trials if trial.settings.seed == 0}
    assert first_rung == set(list_grid_configurations(protocol))
    assert len(get_best_configuration(trials)) == protocol.seeds


@given(generate_race_protocols(), st.integers())
def test_race_is_independent_of_completion_order(protocol, salt):
    compute_score, rng, trials = create_coarse_scorer(salt), random.Random(salt), []
    while pending_hyperparameters := get_next_round(protocol, trials)[1]:
        trials += [
            create_completed_trial(hyperparameters, compute_score)
            for hyperparameters in rng.sample(
                pending_hyperparameters, rng.randint(1, len(pending_hyperparameters))
            )
        ]
        rng.shuffle(trials)
    sequential_trials = simulate_search(protocol, compute_score)
    assert count_hyperparameters(trials) == count_hyperparameters(sequential_trials)
    expected_counts = count_hyperparameters(get_best_configuration(sequential_trials))
    assert count_hyperparameters(get_best_configuration(trials)) == expected_counts


@given(generate_race_protocols(), st.integers())
def test_grid_after_race_repeats_no_trial(protocol, salt):
    grid_protocol = protocol.model_copy(update={"search": "grid"})
    race_trials = simulate_search(protocol, create_coarse_scorer(salt))
    trials = simulate_search(grid_protocol, stored_trials=filter_trials(grid_protocol, race_trials))
    assert count_hyperparameters(trials) == count_hyperparameters(simulate_search(grid_protocol))


def test_race_with_more_seeds_only_repeats_final_rung():
    stored_trials = simulate_search(PAPER_PROTOCOL)
    new_trials = simulate_search(SweepProtocol(seeds=12), stored_trials=stored_trials)[len(stored_trials) :]
    assert sorted(trial.settings.seed for trial in new_trials) == [10, 10, 11, 11]


def test_failed_trial_blocks_its_round_and_is_never_best():
    first_trial, *remaining_trials = map(create_completed_trial, get_next_round(PAPER_PROTOCOL, [])[1])
    failed_trial = mark_trial_failed(first_trial)
    assert get_next_round(PAPER_PROTOCOL, [failed_trial, *remaining_trials]) == (0, [failed_trial.settings])
    assert get_best_configuration([failed_trial]) == []


def test_filter_trials_drops_trials_outside_protocol():
    trials = simulate_search(SweepProtocol(search="grid", seeds=3))
    assert filter_trials(SweepProtocol(epochs=3), trials) == []
    assert len(filter_trials(SweepProtocol(seeds=2, batch_sizes=[16]), trials)) == 16


def test_tpe_respects_ranges_and_budget_and_runs_best_configuration_with_every_seed():
    ranges = {"learning_rate": [1e-6, 1e-3], "epochs": [2, 5], "warmup": ["0%", "20%"]}
    protocol = SweepProtocol(
        **TPE_OPTIONS, tpe={"trials": 18, "weight_decay": [0, 0.2], "layer_decay": [0.7, 1]} | ranges
    )
    trials = simulate_search(protocol)
    proposed_trials = [trial for trial in trials if trial.settings.seed == 0]
    assert len(count_hyperparameters(proposed_trials)) == 18
    assert len(trials) == compute_max_trial_count(protocol) == 20
    for hyperparameters in count_hyperparameters(proposed_trials):
        assert 1e-6 <= hyperparameters.learning_rate <= 1e-3 and hyperparameters.epochs in range(2, 6)
        assert hyperparameters.warmup.unit == "%" and 0 <= hyperparameters.warmup.value <= 20
        assert 0 <= hyperparameters.weight_decay <= 0.2 and 0.7 <= hyperparameters.layer_decay <= 1
    assert len({trial.settings.layer_decay for trial in proposed_trials}) == 18
    best_trials = get_best_configuration(trials)
    assert len(best_trials) == 3 and best_trials[0] == max(proposed_trials, key=lambda trial: trial.score)


def test_tpe_scores_improve_after_startup_trials():
    protocol = SweepProtocol(**TPE_OPTIONS, tpe={"trials": 32, "learning_rate": [1e-8, 1]})
    scores = [trial.score for trial in simulate_search(protocol)]
    assert sum(scores[24:32]) > sum(scores[:8]) and max(scores) > 79


@pytest.mark.parametrize("stored_trial_count", [3, 9, 10])
def test_tpe_resumed_at_any_point_runs_same_trials(stored_trial_count):
    protocol = SweepProtocol(**TPE_OPTIONS, tpe={"trials": 14, "warmup": [0, 100]})
    uninterrupted_trials = simulate_search(protocol)
    resumed_trials = simulate_search(
        protocol, stored_trials=reversed(uninterrupted_trials[:stored_trial_count])
    )
    assert count_hyperparameters(resumed_trials) == count_hyperparameters(uninterrupted_trials)


def test_tpe_keeps_trials_for_larger_budget_but_not_for_changed_ranges():
    def create_protocol(**tpe_options):
        return SweepProtocol(**TPE_OPTIONS, tpe=tpe_options)

    stored_trials = [
        replace(trial, search=get_search_name(create_protocol()))
        for trial in simulate_search(create_protocol(trials=10))
    ]
    extended_trials = simulate_search(
        create_protocol(trials=14), stored_trials=filter_trials(create_protocol(trials=14), stored_trials)
    )
    assert sum(trial.settings.seed == 0 for trial in extended_trials) == 14
    assert extended_trials[:12] == stored_trials
    assert filter_trials(create_protocol(epochs=[1, 2]), stored_trials) == []


def test_tpe_with_smaller_budget_counts_only_trials_of_that_budget():
    small_protocol, large_protocol = (
        SweepProtocol(**TPE_OPTIONS, tpe={"trials": trial_count}) for trial_count in (4, 16)
    )
    stored_trials = [
        replace(trial, search=get_search_name(large_protocol)) for trial in simulate_search(large_protocol)
    ]
    trials = simulate_search(small_protocol, stored_trials=filter_trials(small_protocol, stored_trials))
    assert count_hyperparameters(trials) == count_hyperparameters(simulate_search(small_protocol))
    assert filter_trials(large_protocol, stored_trials) == stored_trials


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("learning_rates=[1e-5, 1e-5]", "sweep.learning_rates: 1e-05 is listed twice"),
        ("learning_rates=[]", "sweep.learning_rates: is empty"),
        ("seeds=0", "sweep.seeds: should be greater than 0"),
        ("seeds=1000000", "more than 100,000 trials"),
        ("weight_decay=yes", "sweep.weight_decay: should be a valid number"),
        ("layer_decay=0", "sweep.layer_decay: should be greater than 0"),
        ("layer_decay=1.5", "sweep.layer_decay: should be less than or equal to 1"),
        ("race_runs=24", "race_runs must be at least 25"),
        ("search=random", "sweep.search: should be 'race', 'grid' or 'tpe'"),
        ("tpe.epochs=3", "sweep.tpe.epochs: invalid range 3"),
        ("tpe.epochs=[5, 2]", "5 is not below 2"),
        ("tpe.warmup=[10, 20%]", "have different units; write both in steps"),
        ("runs_per_gpu=51", "sweep.runs_per_gpu: should be less than or equal to 50"),
    ],
)
def test_invalid_sweep_setting_raises_with_key_name(override, message):
    with pytest.raises(McbertError) as error_info:
        load_experiment({"name": "a", "models": {"a": {"pretrained": "a/b"}}}, [f"sweep.{override}"])
    assert message in str(error_info.value)
