"""Drafts from Transformers' prompt lookup, or from an assistant with the model's own tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import internals

# These need the model's hidden states, or its own layers, or change what is drawn.
_OTHER_WAYS = ("use_mtp", "speculation_type", "assistant_early_exit", "assistant_ensemble_weight")
_ONLY_FOR_THE_PROMPT = ("inputs_embeds", "pixel_values", "pixel_values_videos", "mm_token_type_ids")


def asks_for_head(config: Any) -> bool:
    """As in Transformers, early exits and prompt lookup go first, and an assistant last."""
    others = config.assistant_early_exit, config.prompt_lookup_num_tokens
    return bool(config.use_mtp) and others == (None, None)


def are_served(ids: Tensor, config: Any, assistant: Any, arguments: dict[str, Any]) -> bool:
    if len(ids) > 1 or not ids.numel() or any(getattr(config, name) for name in _OTHER_WAYS):
        return False
    others = (arguments.get(name) for name in ("assistant_tokenizer", *_ONLY_FOR_THE_PROMPT))
    return assistant is None or (
        all(each is None for each in others) and "Assistant" not in type(assistant).__name__
    )


class Candidates:
    """A `Drafter`, whose first call is for the prompt and one token."""

    def __init__(
        self,
        model: Any,
        ids: Tensor,
        processors: Any,
        config: Any,
        assistant: Any,
        arguments: dict[str, Any],
    ) -> None:
        arguments = dict(arguments)
        if (mask := arguments.get("attention_mask")) is not None:
            arguments["attention_mask"] = F.pad(mask, (0, 1), value=1)
        if (positions := arguments.get("position_ids")) is not None:
            arguments["position_ids"] = torch.cat([positions, positions[..., -1:] + 1], -1)
        self._source = internals.candidate_generator(
            model, config, ids, processors, arguments, assistant
        )
        self.are_sampled = config.prompt_lookup_num_tokens is None
        self._assistant = assistant if self.are_sampled else None

    def __call__(self, ids: Tensor, right: int, made: int) -> tuple[Tensor, Tensor | None]:
        source = self._source
        if made:
            # Of the scores, it reads only how many there are.
            source.update_candidate_strategy(ids, torch.empty(1, made + 1, 0), right)
            if self._assistant is not None:
                kept = self._assistant.generation_config
                if kept.num_assistant_tokens_schedule == "heuristic":
                    kept.num_assistant_tokens = source.num_assistant_tokens
        longer, scores = source.get_candidates(ids)
        return longer[:, ids.shape[1] :], scores
