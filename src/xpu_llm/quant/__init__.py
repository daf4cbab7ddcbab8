"""Weight formats, and the modules that hold them."""

from .experts import PackedExperts
from .formats import CHOICES, FORMATS
from .modules import LowBitEmbedding, LowBitLinear
from .weight import PackedWeight

__all__ = ["CHOICES", "FORMATS", "LowBitEmbedding", "LowBitLinear", "PackedExperts", "PackedWeight"]
