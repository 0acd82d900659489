"""A stand-in for torch's `DataLoader`, which shares one stream among a job's ranks."""

from distinput.torch.loader import DataLoader

__all__ = ["DataLoader"]
