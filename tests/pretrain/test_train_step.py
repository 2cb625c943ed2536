import functools
import multiprocessing

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

from mcbert_ray.corpus.manifest import Manifest
from mcbert_ray.errors import McbertError
from mcbert_ray.pretrain.data_loader import iter_training_batches
from mcbert_ray.pretrain.metrics import MetricAccumulator
from mcbert_ray.pretrain.micro_batch import find_max_row_count
from mcbert_ray.pretrain.sampler import DistributedRowSampler, get_batch_indices
from mcbert_ray.pretrain.train_step import PretrainStep
from mcbert_ray.training import compilation
from mcbert_ray.training.distributed import DistributedContext
from tests.support import create_small_experiment, prepare_plan

CPU_DEVICE = torch.device("cpu")
OBJECTIVE_RECIPE_PAIRS = [
    ("roberta", "paper"),
    ("bert", "paper"),
    ("electra-sample", "paper"),
    ("mcbert", "paper"),
    ("mcbert", "fast"),
]


def enumerate_batches(train_step, step_count):
    plan, context, steps = train_step.plan, train_step.context, range(step_count)
    directory, batch_size = plan.layout.corpus_directory, plan.settings.batch_size
    batch_indices = get_batch_indices(context.rank, context.world_size, batch_size)
    sampler = DistributedRowSampler(
        directory, Manifest.from_directory(directory), plan.seed, batch_size, batch_indices
    )
    windows = map(sampler.read_window, sampler.get_window_indices(steps))
    return enumerate(iter_training_batches(train_step.objective, sampler, steps, windows))


def run_first_step(plan, overflow_rank=None):
    """Return the gradients and the state after one step. The gradients of `overflow_rank` are infinite."""
    train_step, gradients = PretrainStep(plan, DistributedContext(CPU_DEVICE)), {}
    apply_gradients = train_step.optimizer.apply_gradients

    def record_and_apply_gradients(step_gradients):
        gradients.update({f"gradient.{name}": gradient.clone() for name, gradient in step_gradients.items()})
        apply_gradients(step_gradients)

    train_step.optimizer.apply_gradients = record_and_apply_gradients
    if train_step.context.rank == overflow_rank:
        train_step.objective.bias.register_hook(lambda gradient: gradient * torch.inf)
    for step, batch in enumerate_batches(train_step, 1):
        train_step.train_batch(batch, step, MetricAccumulator(train_step.context))
    return gradients | train_step.state_dict()


def run_worker(rank, directory, jobs):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(directory / "rendezvous"), 2), rank=rank, world_size=2
    )
    for name, job in jobs.items():
        safetensors.torch.save_file(run_first_step(*job), directory / f"{name}-{rank}")


def create_plan(directory, objective_name, recipe, *overrides):
    settings = create_small_experiment(directory / f"{objective_name}-{recipe}", objective_name)
    return prepare_plan(settings, f"pretrain.recipe={recipe}", "pretrain.dropout=0", *overrides)


@pytest.fixture(scope="module")
def load_rank_results(tmp_path_factory):
    """Return a loader of both ranks' results by job. The ranks get 3 and 4 rows, in micro-batches of 2."""
    directory = tmp_path_factory.mktemp("workers")
    jobs = {
        "-".join(objective_and_recipe): [
            create_plan(directory, *objective_and_recipe, "pretrain.micro_batch_size=2")
        ]
        for objective_and_recipe in OBJECTIVE_RECIPE_PAIRS
    }
    jobs["compressed"] = [create_plan(directory, "roberta", "paper", "pretrain.reduce_in_16_bits=true")]
    for recipe in ("paper", "fast"):
        jobs[f"overflow-{recipe}"] = [
            create_plan(directory / "fp16", "roberta", recipe, "pretrain.precision=fp16"),
            1,
        ]
    spawn_context = multiprocessing.get_context("spawn")
    workers = [
        spawn_context.Process(target=run_worker, args=(rank, directory, jobs), daemon=True)
        for rank in range(2)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)
        assert worker.exitcode == 0
    return lambda name: [safetensors.torch.load_file(directory / f"{name}-{rank}") for rank in range(2)]


def select_tensors(prefix, tensors):
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}


@pytest.mark.parametrize("objective_and_recipe", OBJECTIVE_RECIPE_PAIRS)
def test_two_workers_with_gradient_accumulation_match_single_worker(
    load_rank_results, tmp_path, objective_and_recipe
):
    single_worker_result, (rank_0_result, rank_1_result) = (
        run_first_step(create_plan(tmp_path, *objective_and_recipe)),
        load_rank_results("-".join(objective_and_recipe)),
    )
    torch.testing.assert_close(rank_0_result, rank_1_result, rtol=0, atol=0)
    torch.testing.assert_close(
        select_tensors("gradient", rank_0_result),
        select_tensors("gradient", single_worker_result),
        rtol=1e-5,
        atol=1e-5,
    )
    if objective_and_recipe[1] == "paper":  # Muon's 16-bit iterations amplify the last bit of a gradient
        torch.testing.assert_close(
            select_tensors("model", rank_0_result),
            select_tensors("model", single_worker_result),
            rtol=0,
            atol=1e-5,
        )


def test_gradients_reduced_in_16_bits_approximate_exact_gradients(load_rank_results):
    exact_gradients, compressed_gradients = (
        select_tensors("gradient", load_rank_results(name)[0]) for name in ("roberta-paper", "compressed")
    )
    exact_gradients, compressed_gradients = (
        torch.cat([gradient.flatten() for gradient in gradients.values()])
        for gradients in (exact_gradients, compressed_gradients)
    )
    assert 1e-4 < (compressed_gradients - exact_gradients).norm() / exact_gradients.norm() < 1e-2


@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_overflow_on_single_rank_skips_update_on_all_ranks(load_rank_results, tmp_path, recipe):
    initial_state = PretrainStep(
        create_plan(tmp_path, "roberta", recipe), DistributedContext(CPU_DEVICE)
    ).state_dict()
    for state in load_rank_results(f"overflow-{recipe}"):
        torch.testing.assert_close(
            select_tensors("model", state), select_tensors("model", initial_state), rtol=0, atol=0
        )
        assert state["scaler.scale"] == 2**15
        assert not any(moment.any() for moment in select_tensors("optimizer", state).values())


@pytest.mark.parametrize(
    ("recipe", "step_count", "expected_sharpness_by_step"),
    [
        ("paper", 20, {0: 1, 19: 1}),
        ("fast", 20, {0: 1 / 8000, 9: 1 / 8, 19: 1}),
        ("fast", 500_000, {4_999: 1 / 8, 9_999: 1, 400_000: 1}),
    ],
)
def test_sharpness_warms_up_only_under_fast_recipe(tmp_path, recipe, step_count, expected_sharpness_by_step):
    train_step = PretrainStep(
        create_plan(tmp_path, "electra", recipe, f"pretrain.steps={step_count}"),
        DistributedContext(CPU_DEVICE),
    )
    [(_, batch)] = enumerate_batches(train_step, 1)
    for step, sharpness in expected_sharpness_by_step.items():
        train_step.train_batch(batch, step, MetricAccumulator(train_step.context))
        assert train_step.objective.sharpness == pytest.approx(sharpness)
    train_step.evaluate_batch(batch, min(expected_sharpness_by_step))
    assert train_step.objective.sharpness == pytest.approx(
        expected_sharpness_by_step[min(expected_sharpness_by_step)]
    )


@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_compiled_step_is_not_recompiled_after_first_step(tmp_path, monkeypatch, recipe):
    graphs, torch_compile = [], torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda function, **_: torch_compile(
            function, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph
        ),
    )
    monkeypatch.setattr(
        compilation, "_compile_forward", functools.cache(compilation._compile_forward.__wrapped__)
    )
    torch.compiler.reset()
    plan = create_plan(
        tmp_path,
        "mcbert",
        recipe,
        "pretrain.compile=true",
        "pretrain.micro_batch_size=7",
        "pretrain.dropout=0.1",
    )
    train_step, graph_counts, token_counts = PretrainStep(plan, DistributedContext(CPU_DEVICE)), set(), set()
    for step, batch in enumerate_batches(train_step, 6):
        train_step.train_batch(batch, step, MetricAccumulator(train_step.context))
        train_step.evaluate_batch(batch.split_rows(3)[0], step)
        graph_counts.add(len(graphs))
        token_counts.add((int(batch.chosen.sum()), int(batch.real.sum())))
    assert len(token_counts) > 3 and len(graph_counts) == 1 and graphs


@pytest.mark.parametrize("objective_and_recipe", [*OBJECTIVE_RECIPE_PAIRS, ("electra-complex", "paper")])
def test_objective_never_synchronizes_with_host(tmp_path, objective_and_recipe):
    """Tensors on the meta device have no values, so a read on the host raises."""
    train_step = PretrainStep(create_plan(tmp_path, *objective_and_recipe), DistributedContext(CPU_DEVICE))
    train_step.objective.set_step(0, train_step.plan.step_count)
    [(_, batch)] = enumerate_batches(train_step, 1)
    sums = train_step.objective.to("meta")(batch.to(torch.device("meta")))
    sum(sums[name] for name in train_step.objective.weights).backward()
    assert all(weight.grad is not None for weight in train_step.objective.parameters())


@pytest.mark.parametrize(
    ("budget_bytes", "expected_row_count"), [(110, 1), (400, 30), (1375, 127), (9999, 256)]
)
def test_find_max_row_count_fills_budget_and_probes_within_budget(budget_bytes, expected_row_count):
    def measure_peak_bytes(row_count):
        assert row_count <= 2 or 100 + 10 * row_count <= budget_bytes
        return 100 + 10 * row_count

    assert find_max_row_count(budget_bytes, 256, measure_peak_bytes) == expected_row_count


def test_find_max_row_count_raises_if_single_row_exceeds_budget():
    with pytest.raises(McbertError, match=r"1 row needs 10\.0 GiB of GPU memory, but 5\.0 GiB"):
        find_max_row_count(5 * 2**30, 256, lambda row_count: 10 * 2**30 * row_count)
