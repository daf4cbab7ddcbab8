"""Turns ops and steps into the structs that native code reads.

No address crosses anywhere else, and none crosses before its tensor's dtype, shape, strides and
device have been checked.
"""

from . import checks
from .checks import FLOAT_DTYPES, TILE_ALIGNMENT
from .step_encoder import Encoder

__all__ = ["FLOAT_DTYPES", "TILE_ALIGNMENT", "Encoder", "checks"]
