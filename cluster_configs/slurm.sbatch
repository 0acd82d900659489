#!/bin/bash
# One task for each GPU, with no Ray cluster: distinput's DataLoader starts one inside the job.
#
#     sbatch cluster_configs/slurm.sbatch
#
# Never run under SLURM: the tests only run it with SLURM's variables and a stand-in for srun.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --requeue
set -euo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export MASTER_ADDR MASTER_PORT

# A task's workers may run on any core of its node's tasks, so none is bound. A requeued job resumes.
srun --cpu-bind=none --kill-on-bad-exit bash -c '
    export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID
    exec python examples/torch_loader.py \
        --workers $((SLURM_CPUS_PER_TASK - 1)) --checkpoint "run-$SLURM_JOB_ID.pt" "$@"
' task "$@"
