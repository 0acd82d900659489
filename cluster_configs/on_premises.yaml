# Machines that you reach by SSH, each with the same release of Python 3.14. From the root of the checkout:
#   ray up cluster_configs/on_premises.yaml
# Set the addresses and the user first.
cluster_name: distinput
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12, 192.0.2.13]

auth:
  ssh_user: ubuntu

file_mounts:
  ~/distinput: .
rsync_exclude: ["**/.git", "**/.venv"]
rsync_filter: [.gitignore]

setup_commands:
  - test -d ~/venv || python3.14 -m venv ~/venv
  - ~/venv/bin/pip install "ray[default]==2.61.0" ~/distinput
  # Ray runs its own commands in a login shell, and needs to find `ray` there.
  - grep -q venv/bin/activate ~/.bashrc || echo 'source ~/venv/bin/activate' >> ~/.bashrc

head_start_ray_commands:
  - ulimit -n 65536; ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml

# All machines share one node type here, so each decides for itself: with no GPU, it is an input node.
worker_start_ray_commands:
  - >-
    ulimit -n 65536;
    if nvidia-smi -L > /dev/null 2>&1; then slots=0; else slots=$(nproc); fi;
    ray start --address=$RAY_HEAD_IP:6379 --resources="{\"input\": $slots}"
