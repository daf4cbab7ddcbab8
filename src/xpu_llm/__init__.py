"""Low-bit, fused Transformers models on Intel GPUs and on CPUs."""

from .errors import BackendUnavailableError, CheckpointError, SlowPathWarning
from .explain import Explanation, explain
from .families import register_family
from .llm_patching import llm_patch, llm_unpatch
from .loading import AutoModelForCausalLM, LowBitConfig
from .optimize import optimize_model

__version__ = "0.1.0"

__all__ = [
    "AutoModelForCausalLM",
    "BackendUnavailableError",
    "CheckpointError",
    "Explanation",
    "LowBitConfig",
    "SlowPathWarning",
    "explain",
    "llm_patch",
    "llm_unpatch",
    "optimize_model",
    "register_family",
]
