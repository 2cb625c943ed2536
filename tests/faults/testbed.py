"""Ray nodes that share only S3, and an experiment that leaves a trail of what each step saw."""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.clusters.shipped import need_loopback_only, ray_settings
from tests.command import Command, kill_group, write_experiment
from tests.conftest import ENVIRONMENT, unavailable
from tests.s3 import running_s3
from tests.support import WORDS, small_experiment

WATCHED = """
import json, os, time, zlib
import ray
from mcbert_ray.objectives.flops import mcbert as flops
from mcbert_ray.objectives.mcbert import McBert

class OBJECTIVE(McBert):
    def make_batch(self, rows, others, key, first_row, mask_rate):
        batch = super().make_batch(rows, others, key, first_row, mask_rate)
        if len(key) == 3:
            seen = [zlib.crc32(row.tobytes()) for row in (2 * batch.ids + batch.chosen).numpy()]
            line = dict(step=key[2], first_row=first_row, seen=seen, time=time.time(), pid=os.getpid())
            with open({trail!r}, "a") as trail:
                trail.write(json.dumps(line | dict(node=ray.get_runtime_context().get_node_id())) + "\\n")
        return batch

    def forward(self, batch):
        time.sleep({pause} * self.training)  # so that a fault can come in the middle
        return super().forward(batch)
"""


class Testbed:
    """Each node has a disk of its own at `private`, its home and its working and temporary folder."""

    __test__ = False

    def __init__(self, folder, s3):
        self.folder, self.s3, self.bucket = folder, s3, s3.new_bucket()
        self.private, self.nodes, self.address = folder / "private", [], None
        self.private.mkdir()
        self.environment = (
            ENVIRONMENT
            | s3.environment
            | ray_settings()
            | {"RAY_TMPDIR": str(folder), "RAY_AUTH_MODE": "disabled"}
        )

    def add_node(self, cores=1):
        script = 'mount -t tmpfs own "$0" && cd "$0" && echo {} > ray_bootstrap_config.yaml && exec "$@"'
        arguments = [Path(__file__).with_name("node.py"), str(cores), *filter(None, [self.address])]
        node = subprocess.Popen(
            ["unshare", "--mount", "sh", "-c", script, self.private, sys.executable, *arguments],
            env=self.environment | {"HOME": str(self.private), "TMPDIR": str(self.private)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.nodes.append(node)
        self.address = node.stdout.readline().strip()
        assert self.address, "the node did not start"
        return node

    def kill_node(self, node):
        self.nodes.remove(node)
        kill_group(node)

    def node_of(self, pid):
        ancestors = {parent.pid for parent in psutil.Process(pid).parents()}
        return next(node for node in self.nodes if node.pid in ancestors)

    def busy_workers(self):
        """The processes that train, fine-tune or prepare."""
        found = []
        for node in self.nodes:
            for process in psutil.Process(node.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    title = " ".join(process.cmdline())
                    if title.startswith(("ray::RayTrainWorker", "ray::Worker", "ray::Read", "ray::Map")):
                        found.append(process)
        return found

    def experiment(self, name, steps, pause=0.02, text=None):
        """The file of an experiment whose inputs and storage are all on S3."""
        folder = self.folder / name
        given = small_experiment(folder, str(folder / "watched.py"))
        (folder / "watched.py").write_text(WATCHED.format(trail=str(folder / "trail"), pause=pause))
        for file in text or [Path(given["corpus"]["sources"])]:
            (self.bucket / "text" / file.name).write_bytes(file.read_bytes())
        rows = [f"{' '.join((WORDS * 2)[n % 12 : n % 12 + 2 + n % 5])},{n % 12 + n % 5}" for n in range(240)]
        (self.bucket / "task.csv").write_bytes("\n".join(["text,label", *rows]).encode())
        given["corpus"] |= {"sources": f"{self.bucket}/text", "vocab_size": 512}
        given["pretrain"] |= {"steps": steps, "workers": 2, "precision": "fp16", "save_every_minutes": 0.005}
        given["pretrain"]["checkpoints"] = ["50%", "100%"]
        task = {"name": "place", "train": f"{self.bucket}/task.csv", "kind": "regression"}
        sweep = {"tasks": [task], "learning_rates": [1e-3], "batch_sizes": [8], "seeds": 6, "epochs": 3}
        return write_experiment(folder, given | {"name": name, "storage": str(self.bucket), "sweep": sweep})

    def start(self, *arguments, **options):
        return Command(*arguments, env=self.environment | {"RAY_ADDRESS": self.address}, **options)

    def trail(self, name):
        file = self.folder / name / "trail"
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def saved_step(self, name):
        files = (self.bucket / name / "pretraining" / "model" / "resume").files()
        return max(
            (int(file.name.split("-")[1].split(".")[0]) for file in files if "step" in file.name), default=0
        )


@contextlib.contextmanager
def testbed(nodes):
    need_loopback_only()
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        unavailable("needs the right to make mount namespaces")
    with tempfile.TemporaryDirectory() as folder, running_s3() as s3:
        bed = Testbed(Path(folder), s3)
        try:
            for _ in range(nodes):
                bed.add_node()
            yield bed
        finally:
            for node in bed.nodes:
                kill_group(node)


testbed.__test__ = False
