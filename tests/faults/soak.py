"""Kill workers, nodes and the driver at seeded times, and compare the results with a fault-free baseline.

python -m tests.faults.soak --kills 30 --text DIRECTORY_OF_TEXT_FILES
"""

import argparse
import contextlib
import io
import itertools
import random
import time
from collections import Counter
from pathlib import Path

import pandas as pd
import psutil

from mcbert_ray.errors import McbertError
from mcbert_ray.storage.run_layout import CHECKPOINT_RECORD_NAME, RunLayout
from mcbert_ray.sweep.store import read_trials
from tests.faults.testbed import start_testbed
from tests.support import assert_identical_weights

KILL_TARGETS = ("worker", "node", "driver")
STAGE_NAMES = ("prepare", "pretrain", "sweep")


class SoakRunner:
    """Runs one experiment twice: as `baseline`, and as `faulty` with injected kills."""

    def __init__(self, testbed, step_count, overrides=(), text_files=None):
        self.testbed = testbed
        self.baseline_run, self.faulty_run = testbed.bucket / "baseline", testbed.bucket / "faulty"
        self.baseline_arguments, self.faulty_arguments = (
            ("run", testbed.write_experiment(run.name, step_count, text_files=text_files), *overrides)
            for run in (self.baseline_run, self.faulty_run)
        )
        self._trial_seconds = {}  # first observed duration by trial id: a rerun has a different duration

    def run_baseline(self):
        with self.testbed.start_driver(*self.baseline_arguments) as driver:
            assert driver.wait(900) == 0, driver.output

    def run_with_kills(self, kills, seed=0):
        """Inject each (stage, target) of `kills` after its stage has stored progress, with a random delay.

        Return the injected (stage, target) pairs. `seed` determines the delays and the killed processes.
        """
        rng, injected_kills = random.Random(seed), []
        driver = self.testbed.start_driver(*self.faulty_arguments)
        try:
            for stage, target in kills:
                if self._wait_for_progress(stage, driver, timeout_seconds=rng.choice([2, 300, 300])):
                    time.sleep(rng.uniform(0, 0.3))
                    injected_kills.append((self._read_progress()[0], target))
                    driver = self._kill_target(target, driver, rng)
            assert driver.wait(900) == 0, driver.output
        finally:
            driver.kill()
        return injected_kills

    def assert_identical_results(self):
        """Assert that both runs have identical weights and scores, and return the trial count."""
        runs = (self.baseline_run, self.faulty_run)
        for budget_label in {file.parent.name for file in list_checkpoint_files(self.baseline_run)}:
            assert_identical_weights(
                *(RunLayout(run).get_checkpoint_directory("model", budget_label) for run in runs)
            )
        columns = ["model", "flops", "task", "learning_rate", "batch_size", "seed", "score"]
        expected_trials, actual_trials = (
            pd.read_csv(io.BytesIO((run / "trials.csv").read_bytes())) for run in runs
        )
        assert actual_trials.score.nunique() > 1 and not actual_trials.duplicated(columns[:-1]).any()
        pd.testing.assert_frame_equal(expected_trials[columns], actual_trials[columns], check_exact=True)
        final_seconds = {trial.id: trial.seconds for trial in read_trials(self.faulty_run)}
        assert self._trial_seconds.items() <= final_seconds.items(), "a finished trial was lost or repeated"
        return len(actual_trials)

    def _read_progress(self):
        """Return the faulty run's current stage, and its count of files, steps or trials."""
        layout = RunLayout(self.faulty_run)
        if not layout.manifest_file.exists():
            return "prepare", len(layout.corpus_directory.list_files(recursive=True))
        file_names = [file.name for file in list_checkpoint_files(self.faulty_run)]
        if file_names.count(CHECKPOINT_RECORD_NAME) < 2:
            return "pretrain", self.testbed.read_latest_saved_step(self.faulty_run.name)
        with contextlib.suppress(McbertError):  # a trial file was compacted during the read
            trials = read_trials(self.faulty_run)
            trial_seconds = {trial.id: trial.seconds for trial in trials if trial.status == "done"}
            self._trial_seconds = trial_seconds | self._trial_seconds
        return "sweep", len(self._trial_seconds)

    def _wait_for_progress(self, stage, driver, timeout_seconds):
        """Return True once `stage` stores progress or `timeout_seconds` elapse, or False if `stage` ends.

        With a small `timeout_seconds`, the kill occurs during a restart.
        """
        initial_progress_count, start_time = None, time.monotonic()
        while driver.process.poll() is None:
            current_stage, progress_count = self._read_progress()
            if STAGE_NAMES.index(current_stage) > STAGE_NAMES.index(stage):
                return False
            if current_stage == stage:
                if initial_progress_count is None:
                    initial_progress_count = progress_count
                has_timed_out = time.monotonic() - start_time > timeout_seconds
                if progress_count != initial_progress_count or (progress_count and has_timed_out):
                    return True
            time.sleep(0.2)
        return False

    def _kill_target(self, target, driver, rng):
        """Kill a worker, a node or the driver, as `target` selects, and return the running driver."""
        testbed = self.testbed
        if target == "driver":
            driver.kill()
            return testbed.start_driver(*self.faulty_arguments)
        list_workers = testbed.list_busy_workers
        workers = driver.wait_until(list_workers) if target == "worker" else list_workers()
        with contextlib.suppress(psutil.NoSuchProcess):
            if target == "worker":
                rng.choice(workers).kill()
            else:
                head_node, *worker_nodes = testbed.nodes
                busy_nodes = [testbed.find_node(worker.pid) for worker in workers]
                candidate_nodes = [node for node in busy_nodes if node is not head_node]
                testbed.kill_node(rng.choice(candidate_nodes or worker_nodes))
                testbed.add_node()
        return driver


def list_checkpoint_files(run):
    return RunLayout(run).get_replica_checkpoints_directory("model").list_files(recursive=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--text", type=Path, required=True, help="20 MB or more, so that kills can occur during preparation"
    )
    arguments = parser.parse_args()
    kill_count = arguments.kills
    stages = ["prepare"] * (kill_count // 6) + ["pretrain"] * (kill_count * 2 // 5)
    stages += ["sweep"] * (kill_count - len(stages))
    targets = list(itertools.islice(itertools.cycle(KILL_TARGETS), kill_count))
    random.Random(arguments.seed).shuffle(targets)
    with start_testbed(node_count=3) as testbed:
        overrides = [f"sweep.seeds={2 * kill_count}", "sweep.epochs=5"]
        soak_runner = SoakRunner(testbed, 25 * kill_count, overrides, sorted(arguments.text.iterdir()))
        soak_runner.run_baseline()
        kills = soak_runner.run_with_kills(zip(stages, targets, strict=True), arguments.seed)
        print(f"{len(kills)} kills: {dict(Counter(kills))}")
        print(f"the weights and all {soak_runner.assert_identical_results()} scores equal the baseline's")


if __name__ == "__main__":
    main()
