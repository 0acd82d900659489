"""DDP with distinput's DataLoader: exact losses, exact validation, and a resume in mid-epoch.

    python examples/torch_loader.py
    torchrun --nproc-per-node 2 examples/torch_loader.py --checkpoint run.pt --epochs 2
    torchrun --nproc-per-node 3 examples/torch_loader.py --checkpoint run.pt --epochs 4    # goes on

On several machines, give torchrun its usual --nnodes and rendezvous flags, and put the checkpoint on a
shared file system. It needs only torch.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from distinput.torch import DataLoader

GLOBAL_BATCH = 48  # Divided among the ranks, so that any world size takes the same steps.
SAVE_EVERY = 5
CLASSES = 3


class Spirals(torch.utils.data.Dataset):
    """Points on three spiral arms. Each read adds fresh noise, as an augmentation would."""

    def __init__(self, length: int, noise: float):
        self.length, self.noise = length, noise

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, key: int) -> tuple[torch.Tensor, int]:
        radius, label = 0.2 + key / self.length, key % CLASSES
        angle = torch.tensor(3 * radius + 2 * torch.pi * label / CLASSES)
        return radius * torch.stack([angle.cos(), angle.sin()]) + self.noise * torch.randn(2), label


def join_job() -> torch.device:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


@torch.no_grad()
def accuracy(network: torch.nn.Module, loader: DataLoader, device: torch.device) -> tuple[float, int]:
    correct, examples = torch.zeros((), device=device), 0
    for points, labels in loader:
        correct += (network(points.to(device)).argmax(1).cpu() == labels).sum() * (not loader.is_repeat)
        examples += loader.count
    if dist.is_initialized():
        dist.all_reduce(correct)
    return correct.item() / examples, examples


def main() -> torch.nn.Module:
    parser = argparse.ArgumentParser(description="Train a small classifier, under torchrun or alone.")
    parser.add_argument("--epochs", type=int, default=4, help="in all, counting those of earlier runs")
    parser.add_argument("--workers", type=int, default=1, help="for each rank")
    parser.add_argument("--checkpoint", type=Path, help="a file to save to; a second run resumes from it")
    arguments = parser.parse_args()

    device = join_job()
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, CLASSES))
    network.to(device)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    batch_size = max(1, GLOBAL_BATCH // world_size)
    options = {"num_workers": arguments.workers, "pin_memory": device.type == "cuda"}
    loader = DataLoader(Spirals(1001, noise=0.05), batch_size, shuffle=True, **options)
    validation = DataLoader(Spirals(241, noise=0), batch_size)

    parts = {"network": network, "optimizer": optimizer, "loader": loader}
    if arguments.checkpoint and arguments.checkpoint.exists():
        for name, state in torch.load(arguments.checkpoint, map_location=device).items():
            parts[name].load_state_dict(state)
    model = torch.nn.parallel.DistributedDataParallel(network) if world_size > 1 else network

    def save() -> None:
        if arguments.checkpoint and rank == 0:  # One rank's loader state holds for all.
            torch.save(
                {name: part.state_dict() for name, part in parts.items()}, f"{arguments.checkpoint}.new"
            )
            os.replace(f"{arguments.checkpoint}.new", arguments.checkpoint)

    for epoch in range(loader.epoch, arguments.epochs):
        for step, (points, labels) in enumerate(loader, 1):
            loss = cross_entropy(model(points.to(device)), labels.to(device), reduction="sum")
            optimizer.zero_grad()
            # DDP averages over the ranks; this makes that the mean over the step's examples.
            (loss * (not loader.is_repeat) * world_size / loader.count).backward()
            optimizer.step()
            if step % SAVE_EVERY == 0:
                save()
        save()
        share, examples = accuracy(network, validation, device)
        if rank == 0:
            print(f"epoch {epoch}: accuracy {share:.3f} on {examples} examples", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()
    return network


if __name__ == "__main__":
    main()
