"""Constants that users write into a pipeline."""

import enum

AUTOTUNE = -1
INFINITE_CARDINALITY = -1
UNKNOWN_CARDINALITY = -2


class AutoShardPolicy(enum.Enum):
    """How a pipeline is divided among workers."""

    OFF = "OFF"
    AUTO = "AUTO"
    FILE = "FILE"
    DATA = "DATA"
    HINT = "HINT"

    @classmethod
    def of(cls, policy: AutoShardPolicy | str) -> AutoShardPolicy:
        return cls(policy.upper() if isinstance(policy, str) else policy)


class ShardHint(enum.Enum):
    SHARD_HINT = "SHARD_HINT"


SHARD_HINT = ShardHint.SHARD_HINT
