"""Finds the parts of a model that the default keeps at 8 bits, since 4 would save little there."""

from torch import nn
from transformers import PreTrainedModel

from .recipe import matches

_TOWER_CONFIGS = ("vision_config", "audio_config", "encoder_config")
_CONNECTORS = ("connector", "*projector", "embed_vision", "embed_audio")
_MOST_ENCODER_WEIGHTS = 10**9


def _is_encoder(model: PreTrainedModel) -> bool:
    """An embedder, a classifier, or what reads pictures or sound for a decoder."""
    return not model.can_generate() and model.num_parameters() <= _MOST_ENCODER_WEIGHTS


def _reads_no_text(module: nn.Module) -> bool:
    """Whisper's encoder does not, and what joins it to the decoder does."""
    if not isinstance(module, PreTrainedModel) or module.main_input_name == "input_ids":
        return False
    inner = (each for each in module.modules() if isinstance(each, PreTrainedModel))
    return _is_encoder(module) and all(each.main_input_name != "input_ids" for each in inner)


def encoder_modules(model: nn.Module) -> set[nn.Module]:
    """Those of vision and audio towers, and of a small model that generates no text."""
    if not isinstance(model, PreTrainedModel):
        return {each for child in model.children() for each in encoder_modules(child)}
    if _is_encoder(model):
        return set(model.modules())
    towers = {type(vars(model.config).get(name)) for name in _TOWER_CONFIGS} - {type(None)}
    found: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module not in found and (
            type(vars(module).get("config")) in towers
            or (towers and matches(name, _CONNECTORS))
            or (module is not model and _reads_no_text(module))
        ):
            found.update(module.modules())
    return found
