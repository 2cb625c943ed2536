# A Ray cluster on Linux machines with SSH access. Edit the lines marked EDIT, and run
# `ray up experiments/clusters/ssh.yaml` in the repository's root. docs/clusters.md has the steps.
cluster_name: mcbert

provider:
  type: local
  head_ip: 192.0.2.1 # EDIT
  worker_ips: [192.0.2.2, 192.0.2.3] # EDIT: [] if the head is the only machine

auth:
  ssh_user: ubuntu # EDIT
  ssh_private_key: ~/.ssh/mcbert # EDIT: Ray copies it to the head, so use a dedicated key

file_mounts:
  ~/mcbert/pyproject.toml: pyproject.toml
  ~/mcbert/constraints.txt: constraints.txt
  ~/mcbert/clusters: experiments/clusters

setup_commands:
  - bash ~/mcbert/clusters/install.sh

head_start_ray_commands:
  - ~/mcbert/venv/bin/ray stop
  # EDIT MCBERT_MAX_GPUS: the total GPU count, so that a run includes the nodes that have not joined yet.
  # Ray's autoscaler v2 fails to track the head node of a local provider, and does not start every worker.
  - >-
    source ~/mcbert/clusters/environment.sh &&
    MCBERT_MAX_GPUS=0 RAY_enable_autoscaler_v2=0
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ~/mcbert/venv/bin/ray stop
  - source ~/mcbert/clusters/environment.sh && ray start --address=$RAY_HEAD_IP:6379
