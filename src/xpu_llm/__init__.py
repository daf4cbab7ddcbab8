"""Low-bit, fused Transformers models on Intel GPUs and on CPUs."""

from .errors import BackendUnavailableError, CheckpointError, SlowPathWarning
from .explain import Explanation, explain
from .loading import AutoModelForCausalLM
from .optimize import optimize_model
from .patches.families import register_family

__version__ = "0.1.0"

__all__ = [
    "AutoModelForCausalLM",
    "BackendUnavailableError",
    "CheckpointError",
    "Explanation",
    "SlowPathWarning",
    "explain",
    "optimize_model",
    "register_family",
]
