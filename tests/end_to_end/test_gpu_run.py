"""`mcbert run` on a GPU with the default kernel settings."""

import pytest

import mcbert_ray
from mcbert_ray.storage.path import StoragePath
from tests.command import run_mcbert
from tests.devices import requires_gpu

pytestmark = [pytest.mark.gpu, requires_gpu]


def test_demo_on_gpu_reduces_loss_with_triton_compile_and_cuda_graphs(tmp_path):
    overrides = ["models={mcbert: {objective: mcbert}}", "pretrain.checkpoints=[100%]", "device=gpu"]
    overrides += [
        "pretrain.precision=auto",
        "sweep.precision=auto",
        "pretrain.seeds=1",
        "pretrain.flops=5e11",
    ]
    overrides += ["sweep.epochs=6"]
    output = " ".join(run_mcbert("run", "demo", f"storage={tmp_path}", *overrides).split())
    assert "is not used" not in output
    for stage in ("pre-train mcbert", "sweep"):
        assert f"{stage} runs on triton: attention" in output
    assert output.count("torch.compile; CUDA graphs") == 2

    run = tmp_path / "demo"
    first_metrics, *_, last_metrics = StoragePath.parse(run / "pretraining/mcbert/curve.json").read_record()[
        "validation"
    ]
    assert last_metrics["mlm"] < 0.8 * first_metrics["mlm"]
    results = mcbert_ray.load_results(run)
    assert results.scores.score.min() > 60 and (run / "report.html").exists()
    assert len(list((run / "compiled").iterdir())) == 2
