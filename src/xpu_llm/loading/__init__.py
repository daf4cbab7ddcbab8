"""Getting models in and out. Importing this registers the checkpoint format with Transformers."""

from .auto import AutoModelForCausalLM
from .in_place import optimize_in_place

__all__ = ["AutoModelForCausalLM", "optimize_in_place"]
