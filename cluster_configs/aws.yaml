# Two GPU trainers and two CPU input nodes on EC2. From the root of the checkout:
#   ray up cluster_configs/aws.yaml
# They cost money until `ray down cluster_configs/aws.yaml`.
cluster_name: distinput
auth_mode: token
max_workers: 10

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a  # One zone, since traffic between zones is billed.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py314-gpu
  container_name: distinput

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 256}
  trainer:
    min_workers: 2
    max_workers: 2
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g5.12xlarge
      BlockDeviceMappings: *disk
  input:
    min_workers: 2
    max_workers: 8
    resources: {CPU: 32, input: 32}
    node_config:
      InstanceType: c6i.8xlarge
      InstanceMarketOptions: {MarketType: spot}  # Losing an input node changes nothing in the output.
      BlockDeviceMappings: *disk

file_mounts:
  ~/distinput: .
rsync_exclude: ["**/.git", "**/.venv"]
rsync_filter: [.gitignore]

setup_commands:
  - pip install ~/distinput  # Add your training framework here.

head_start_ray_commands:
  - ulimit -n 65536; ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
