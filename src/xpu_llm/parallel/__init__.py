"""Tensor and pipeline parallelism: each process holds a share, which is a small model itself."""

from .ranks import Ranks, join
from .share import Share
from .sizes import Sizes

__all__ = ["Ranks", "Share", "Sizes", "join"]
