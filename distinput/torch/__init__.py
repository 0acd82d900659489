"""A stand-in for torch's `DataLoader`, which shares one stream among a job's ranks."""

import gc

# A worker imports torch here, and would spend a quarter of that time in collections that free nothing.
_collects = gc.isenabled()
gc.disable()
try:
    from distinput.torch.loader import DataLoader
finally:
    if _collects:
        gc.enable()

__all__ = ["DataLoader"]
