"""Getting models in and out. Importing this registers the checkpoint format with Transformers."""

from . import quantizer as quantizer
from .auto import AutoModelForCausalLM
from .config import LowBitConfig

__all__ = ["AutoModelForCausalLM", "LowBitConfig"]
