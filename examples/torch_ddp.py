"""PyTorch DDP under Ray Train, with exact losses on uneven steps, exact validation and a resume.

    python examples/torch_ddp.py
    python examples/torch_ddp.py --storage runs --epochs 2
    python examples/torch_ddp.py --storage runs --epochs 4 --ranks 3    # goes on, with another world size

It needs torch, scikit-learn and ray[train]. The data is scikit-learn's copy of "Optical Recognition of
Handwritten Digits", by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository).
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import ray.train
import torch
from ray.train.torch import TorchTrainer, get_device, prepare_model
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy

import distinput as di
from distinput.ray_train import get_stream

GLOBAL_BATCH = 64
TRAINING_ROWS = 1473  # The last step has one row, so all ranks but one get none.


def make_datasets() -> dict[str, di.Dataset]:
    images, labels = load_digits(return_X_y=True)
    digits = di.Dataset.from_tensor_slices(((images / 16).astype(np.float32), labels))
    return {
        "training": digits.take(TRAINING_ROWS).shuffle(seed=0).batch(GLOBAL_BATCH),
        "validation": digits.skip(TRAINING_ROWS).batch(GLOBAL_BATCH),
    }


def train_epoch(model: torch.nn.Module, optimizer: torch.optim.Optimizer, steps: Any) -> None:
    world_size = ray.train.get_context().get_world_size()
    for (images, labels), mask, count in steps:
        losses = cross_entropy(model(images), labels, reduction="none")
        # DDP averages gradients over the ranks; this makes that the mean over the step's real rows.
        loss = losses[mask].sum() * world_size / count
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@torch.no_grad()
def validate(model: torch.nn.Module, batches: Any) -> dict[str, float]:
    totals = torch.zeros(3, dtype=torch.float64, device=get_device())
    for images, labels in batches:
        logits = model(images)
        totals[0] += cross_entropy(logits, labels, reduction="sum")
        totals[1] += (logits.argmax(1) == labels).sum()
        totals[2] += len(labels)
    torch.distributed.all_reduce(totals)
    loss, correct, rows = totals.tolist()
    return {"loss": loss / rows, "accuracy": correct / rows, "rows": rows}


def train_loop(config: dict[str, Any]) -> None:
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 10))
    model = prepare_model(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    saved = {}
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "state.pt"), map_location="cpu")
        network.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])

    stream = get_stream(config["training"], saved.get("input"))
    steps = di.to_torch(stream.steps(), get_device())
    validation = di.to_torch(get_stream(config["validation"]), get_device())

    for epoch in range(stream.epoch, config["epochs"]):
        train_epoch(model, optimizer, steps)
        metrics = validate(network, validation)
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if ray.train.get_context().get_world_rank() == 0:
                # The wrapper's state, not the stream's: it leaves out what was only prefetched.
                parts: dict[str, Any] = {"model": network, "optimizer": optimizer, "input": steps}
                state = {name: part.state_dict() for name, part in parts.items()}
                torch.save(state, Path(folder, "state.pt"))
                checkpoint = ray.train.Checkpoint.from_directory(folder)
                print(f"epoch {epoch}: loss {metrics['loss']:.4f}, accuracy {metrics['accuracy']:.3f}")
            ray.train.report({"epoch": epoch, **metrics}, checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a digit classifier with DDP under Ray Train.")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=4, help="in all, counting those of earlier runs")
    parser.add_argument("--storage", help="a folder for checkpoints; a second run resumes from it")
    parser.add_argument("--gpu", action="store_true", help="give each rank a GPU")
    arguments = parser.parse_args()

    if "RAY_ADDRESS" not in os.environ:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    # The strategy joins RAY_ADDRESS, or starts a private Ray. Ray Train's own would listen outward.
    with di.Strategy(), tempfile.TemporaryDirectory() as scratch:
        result = TorchTrainer(
            train_loop,
            train_loop_config={**make_datasets(), "epochs": arguments.epochs},
            scaling_config=ray.train.ScalingConfig(
                num_workers=arguments.ranks,
                use_gpu=arguments.gpu,
                resources_per_worker={"CPU": 0.25},  # So that a small laptop has room for every rank.
            ),
            run_config=ray.train.RunConfig(
                name="digits",
                storage_path=os.path.abspath(arguments.storage or scratch),
                checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
                failure_config=ray.train.FailureConfig(max_failures=2),
            ),
        ).fit()
    print(result.metrics)


if __name__ == "__main__":
    main()
