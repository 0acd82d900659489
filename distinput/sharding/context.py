"""What a function that builds one worker's dataset is told."""

from dataclasses import dataclass

from distinput.errors import check_int


@dataclass(frozen=True)
class InputContext:
    num_input_pipelines: int = 1
    input_pipeline_id: int = 0
    num_replicas_in_sync: int = 1

    def get_per_replica_batch_size(self, global_size: int) -> int:
        size, spare = divmod(check_int("global_size", global_size, 1), self.num_replicas_in_sync)
        if spare:
            raise ValueError(
                f"The global batch size {global_size} is not divisible "
                f"by {self.num_replicas_in_sync} replicas."
            )
        return size
