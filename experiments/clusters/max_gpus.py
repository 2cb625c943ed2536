"""Print a cluster's maximum GPU count, from the configuration that `ray up` stores on the head.

Ray's autoscaler does not expose that count, so a cluster scaled to zero would appear to have no GPUs.
"""

import json
import sys
from pathlib import Path

config = json.loads(Path(sys.argv[1]).read_text())
node_types = config["available_node_types"]
worker_gpu_counts = [
    node_type["resources"].get("GPU", 0)
    for node_type in node_types.values()
    for _ in range(node_type["max_workers"])
]
largest_gpu_counts = sorted(worker_gpu_counts, reverse=True)[: config["max_workers"]]
print(node_types[config["head_node_type"]]["resources"].get("GPU", 0) + sum(largest_gpu_counts))
