"""The `mcbert` command in the test's process, with real stages that run serially instead of on Ray."""

import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

from mcbert_ray import cli
from mcbert_ray.cluster.allocation import ResourceAllocation
from mcbert_ray.corpus.build import CorpusBuilder
from mcbert_ray.finetune.trainer import FineTuner
from mcbert_ray.pretrain.store import prepare_unfinished_plans
from mcbert_ray.sweep.checkpoint_watcher import iter_ready_cells
from mcbert_ray.sweep.store import compact_cell, write_trial
from mcbert_ray.sweep.strategies import get_next_round
from mcbert_ray.sweep.trial_queue import ActiveCell
from mcbert_ray.sweep.trials import Trial
from tests.command import write_experiment
from tests.end_to_end.examples import add_sweep
from tests.support import create_small_experiment, train_without_ray


class Project:
    """A directory with a corpus, a task, an experiment file and the run `small`."""

    def __init__(self, directory, monkeypatch, capsys):
        self.directory, self.run_directory = directory, directory / "small"
        settings = add_sweep(create_small_experiment(directory, "roberta"), directory)
        settings["sweep"] |= {"seeds": 1, "epochs": 1}
        self.experiment_file = write_experiment(directory, settings)
        self.stop_step, self.training_start_steps = None, []
        self._monkeypatch, self._capsys = monkeypatch, capsys
        monkeypatch.chdir(directory)
        monkeypatch.setattr(cli, "_exit_process", sys.exit)
        monkeypatch.setattr("mcbert_ray.pipeline.run.connect_to_ray", nullcontext)
        # Tests that need the report call `mcbert report`.
        monkeypatch.setattr("mcbert_ray.pipeline.run._write_results_and_report", lambda *_: None)
        monkeypatch.setitem(
            sys.modules, "mcbert_ray.pipeline.supervisor", SimpleNamespace(Supervisor=self._create_supervisor)
        )

    def invoke_cli(self, *arguments, exit_status=0):
        """Run `mcbert` with `arguments`, assert that it exits with `exit_status`, and return its output."""
        self._monkeypatch.setattr(sys, "argv", ["mcbert", *map(str, arguments)])
        self._capsys.readouterr()
        try:
            cli.main()
        except SystemExit as error:
            captured_output = self._capsys.readouterr()
            assert error.code == exit_status, captured_output.out + captured_output.err
            return captured_output.out + captured_output.err

    def run_command(self, command, *overrides):
        return self.invoke_cli(command, self.experiment_file, *overrides)

    def run_failing_command(self, command, *overrides, may_record_settings=False):
        """Assert that `command` exits with status 1, and return its output.

        Unless `may_record_settings` is set, also assert that experiment.json is unchanged.
        """
        record_file = self.run_directory / "experiment.json"
        previous_record = record_file.exists() and record_file.read_bytes()
        output = self.invoke_cli(command, self.experiment_file, *overrides, exit_status=1)
        assert may_record_settings or (record_file.exists() and record_file.read_bytes()) == previous_record
        return output

    def _create_supervisor(self, experiment, progress, *_):
        def run_stages(stages):
            if "prepare" in stages:
                CorpusBuilder(experiment.corpus, experiment.run, progress).build_corpus()
            for plan in prepare_unfinished_plans(experiment) if "pretrain" in stages else ():
                self.training_start_steps.append(train_without_ray(plan, self.stop_step)[0]["step"])
            if "sweep" in stages:
                run_trials(experiment)
            return []

        return SimpleNamespace(run_stages=run_stages)


def run_trials(experiment):
    for active_cell in iter_ready_cells(experiment, experiment.sweep, ResourceAllocation("CPU", 1)):
        if isinstance(active_cell, ActiveCell):
            for hyperparameters in get_next_round(experiment.sweep, list(active_cell.trials.values()))[1]:
                finetune_result = FineTuner("cpu").run_to_completion(
                    active_cell.checkpoint_directory, active_cell.encoded_directory, hyperparameters
                )
                trial = Trial(
                    active_cell.cell,
                    hyperparameters,
                    active_cell.flops,
                    inputs=active_cell.input_fingerprint,
                    device="CPU",
                )
                trial = replace(trial, status="done", scores=tuple(finetune_result.scores))
                write_trial(experiment.run, trial, finetune_result.predictions)
            compact_cell(experiment.run, active_cell.cell)


def write_file(output_file, text="the user's file"):
    output_file.parent.mkdir(parents=True, exist_ok=True)
    output_file.write_text(text)
    return output_file


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
