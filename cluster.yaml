# A Ray cluster on AWS: a head without a GPU, and spot GPU workers that exist only while there is work.
# Create the stack in experiments/clusters/aws-stack.yaml first, edit the lines marked EDIT, and run
# `ray up cluster.yaml` in this directory. docs/clusters.md has the steps.
cluster_name: mcbert # the stack's name
max_workers: 2 # EDIT: the maximum number of GPU nodes
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2 # EDIT: the region of the bucket and the stack
  availability_zone: us-west-2a # EDIT: one only, since AWS bills for gradients that cross zones
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

# The launch templates set the image, the security group and the IAM roles. By default, Ray would open SSH
# to every address, and give the head access to every bucket and the workers to none.
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 6} # of 8: corpus preparation must leave cores for Ray and the driver
    node_config:
      InstanceType: m6i.2xlarge
      LaunchTemplate: {LaunchTemplateName: mcbert-head, Version: $Latest}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}
  gpu:
    min_workers: 0
    resources: {}
    node_config:
      InstanceType: g5.12xlarge # EDIT: this one has four A10G
      InstanceMarketOptions: {MarketType: spot}
      LaunchTemplate: {LaunchTemplateName: mcbert-worker, Version: $Latest}
      BlockDeviceMappings: *disk

file_mounts:
  ~/mcbert/pyproject.toml: pyproject.toml
  ~/mcbert/constraints.txt: constraints.txt
  ~/mcbert/clusters: experiments/clusters

setup_commands:
  - bash ~/mcbert/clusters/install.sh
head_setup_commands: []

head_start_ray_commands:
  - ~/mcbert/venv/bin/ray stop
  - >-
    source ~/mcbert/clusters/environment.sh &&
    MCBERT_MAX_GPUS=$(python ~/mcbert/clusters/max_gpus.py ~/ray_bootstrap_config.yaml) &&
    export MCBERT_MAX_GPUS &&
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ~/mcbert/venv/bin/ray stop
  - >-
    source ~/mcbert/clusters/environment.sh &&
    ray start --address=$RAY_HEAD_IP:6379 &&
    RAY_ADDRESS=$RAY_HEAD_IP:6379 setsid --fork --wait
    bash -c 'bash ~/mcbert/clusters/watch_spot.sh http://169.254.169.254 &> ~/mcbert/spot.log < /dev/null &'
