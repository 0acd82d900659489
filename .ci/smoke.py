"""Reads a pipeline through workers and buffers, in an environment that has only the core dependencies."""

import platform

import numpy as np
import ray

import distinput as di


def total(stream):
    return di.get_replica_context().all_reduce("sum", sum(int(batch[:, 0].sum()) for batch in stream))


dataset = di.Dataset.range(64).filter(lambda k: k % 2).map(lambda k: np.full(50_000, k)).shuffle(8).batch(6)
with di.Strategy(num_replicas=2, timeout=120) as strategy:
    dist = strategy.distribute_dataset(dataset)
    assert sum(step.count for step in dist) == 32
    assert strategy.run(total, args=(dist,)).values == (32 * 32, 32 * 32)
print(f"Ray {ray.__version__} on Python {platform.python_version()} works.")
