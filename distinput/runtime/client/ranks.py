"""Refusing ways to read that would lose or repeat examples without an error."""

import os
import sys

from distinput.errors import DistinputError

_WORLD_SIZES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")


def check_outside_torch_workers() -> None:
    data = sys.modules.get("torch.utils.data")
    if data and (worker := data.get_worker_info()) and worker.num_workers > 1:
        raise DistinputError(
            f"Each of the {worker.num_workers} workers of torch's DataLoader would read every row of this "
            "stream. Loop over the stream itself, which has workers, or use distinput.torch.DataLoader."
        )


def check_one_rank(replica: int, replicas: int) -> None:
    """For a process that reads one replica of an unseeded order, and has given the others to nobody."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        world = distributed.get_world_size()
    else:
        world = int(next(filter(None, map(os.environ.get, _WORLD_SIZES)), 1))
    if world > 1:
        raise DistinputError(
            f"This is one of {world} ranks, and it reads only replica {replica} of {replicas} from its own "
            "Strategy. Each rank would draw another order, so examples would be lost and repeated. Use "
            "distinput.torch.DataLoader, or make one Strategy and send every rank its stream."
        )
