import pytest
import torch

from mcbert_ray.ops.backend import use_backends
from mcbert_ray.ops.candidate_scores import score_candidates
from mcbert_ray.ops.cross_entropy import sum_cross_entropy
from tests.objectives.examples import create_batch, create_objective
from tests.objectives.reference import ReferenceObjective


def assert_loss_and_gradients_match(objective, batch, expected_loss):
    sums, counts = objective(batch), objective.counts(batch)
    actual_loss = sum(weight * sums[name] / counts[name] for name, weight in objective.weights.items())
    torch.testing.assert_close(actual_loss, expected_loss, rtol=1e-5, atol=0)
    parameter_names, parameters = zip(*objective.named_parameters(), strict=True)
    gradients = [
        dict(zip(parameter_names, torch.autograd.grad(loss, parameters), strict=True))
        for loss in (actual_loss, expected_loss)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("objective_name", ["roberta", "bert"])
def test_mlm_objective_matches_reference(objective_name):
    objective = create_objective(objective_name)
    batch = create_batch(objective)
    assert_loss_and_gradients_match(
        objective,
        batch,
        ReferenceObjective(objective).compute_mlm_loss(
            batch, objective.corrupt(batch), objective_name == "bert"
        ),
    )


@pytest.mark.parametrize("objective_name", ["electra", "electra-sample"])
def test_replaced_token_detection_matches_reference(objective_name):
    # With vocab_size=9, some sampled tokens equal the original token.
    objective = create_objective(objective_name, vocab_size=9)
    batch = create_batch(objective, row_count=8)
    corrupted_ids = objective.corrupt(batch).ids
    assert 0 < (corrupted_ids != batch.ids).sum() < batch.chosen.sum()
    loss_mask = batch.real if objective_name == "electra" else objective.get_loss_mask(batch)
    assert_loss_and_gradients_match(
        objective,
        batch,
        ReferenceObjective(objective).compute_electra_loss(batch, corrupted_ids, loss_mask),
    )


def test_electra_complex_matches_reference():
    objective = create_objective("electra-complex")
    batch = create_batch(objective)
    assert_loss_and_gradients_match(
        objective,
        batch,
        ReferenceObjective(objective).compute_electra_complex_loss(batch, objective.corrupt(batch).ids),
    )


@pytest.mark.parametrize(
    ("objective_options", "loss_weight"),
    [
        ({}, 20),
        ({"candidate_count": 100, "loss_weight": 50}, 50),
        ({"candidate_count": 2}, 20),
        ({"nota_id": None}, 20),
    ],
)
def test_mcbert_matches_reference(objective_options, loss_weight):
    objective = create_objective("mcbert", **objective_options)
    batch = create_batch(objective, row_count=3)
    corruption = objective.corrupt(batch, every_position=True)
    sampled_ids = objective.sample_candidates(batch, corruption)
    assert_loss_and_gradients_match(
        objective,
        batch,
        ReferenceObjective(objective).compute_mcbert_loss(batch, corruption.ids, sampled_ids, loss_weight),
    )


@pytest.mark.parametrize(
    ("replaced_fraction", "expected_mcbert_loss", "expected_electra_loss"),
    [(0.15, 0.75, 0.42), (0.06, 0.36, 0.23)],
)
def test_baseline_loss_matches_expected_value_for_replaced_fraction(
    replaced_fraction, expected_mcbert_loss, expected_electra_loss
):
    assert create_objective("mcbert", candidate_count=10).compute_baseline_loss(
        replaced_fraction
    ) == pytest.approx(expected_mcbert_loss, abs=0.005)
    assert create_objective("electra").compute_baseline_loss(replaced_fraction) == pytest.approx(
        expected_electra_loss, abs=0.005
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("operation", ["candidate_scores", "cross_entropy"])
def test_cpu_backend_matches_reference_over_several_chunks(operation, dtype):
    torch.manual_seed(0)
    inputs, embedding_matrix = (
        (3 * torch.randn(300, 4096)).to(dtype).requires_grad_(),
        torch.randn(50, 4096, requires_grad=True),
    )
    targets, candidate_ids = (
        torch.randint(4096, (300,)).where(torch.rand(300) < 0.8, -100),
        torch.randint(50, (300, 3)),
    )
    backend_outputs = []
    for backend in ("cpu", "reference"):
        with use_backends({operation: backend}):
            if operation == "cross_entropy":
                loss = sum_cross_entropy(inputs, targets)
                backend_outputs.append((loss, *torch.autograd.grad(7 * loss, inputs)))
            else:
                scores = score_candidates(inputs, embedding_matrix, candidate_ids)
                backend_outputs.append(
                    (scores, *torch.autograd.grad(scores.sum(), [inputs, embedding_matrix]))
                )
    torch.testing.assert_close(*backend_outputs)
