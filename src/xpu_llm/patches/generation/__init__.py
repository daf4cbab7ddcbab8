"""What a model that can generate gains."""

from typing import Any

from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from ... import internals
from ...backends import get_backend
from ...errors import warn_slow_path
from ...kv import SteppedCache
from ...kv.hybrid import parts_of
from ...kv.recurrent import RecurrentLayer
from ...mixins import Mixin
from ...settings import settings_of
from .. import batching
from ..arguments import CACHE_ARGUMENTS, GENERATION_EXTRAS, cache_of
from ..decoder import stepped_decoder
from ..model import our_cache
from ..stock_cache import take_over
from . import loop
from .candidates import Candidates, are_served, asks_for_head
from .mtp import head_of
from .processors import ForcedChoice, Processors

_FOR_THE_LOOP = ("synced_gpus", "streamer", "inputs_tensor", "assistant_model", *GENERATION_EXTRAS)


def _forget_repeated_prefix(ids: Any, arguments: dict[str, Any]) -> None:
    """Assisted decoding feeds the whole prompt, so a reused cache would hold its start twice."""
    cache, positions = cache_of(arguments), arguments.get("position_ids")
    is_whole = positions is not None and positions.shape[-1] == ids.shape[1]
    if isinstance(cache, SteppedCache) and is_whole and 0 < cache.get_seq_length() < ids.shape[1]:
        cache.crop(-cache.get_seq_length())


def _stop_recording(cache: Any) -> None:
    """Or a cache that is used again would keep a copy of its recurrent state for every token."""
    for layer in parts_of(getattr(cache, "layers", [])):
        if isinstance(layer, RecurrentLayer):
            layer.crop(0)
            layer.record_past = False


def _refuse_spent_cache(ids: Any, config: Any, arguments: dict[str, Any]) -> None:
    """Transformers would feed some of the prompt again, after all that the cache holds."""
    cache, positions = cache_of(arguments), arguments.get("position_ids")
    if isinstance(cache, SteppedCache) and positions is not None and not config.is_assistant:
        held, wanted = cache.get_seq_length(), ids.shape[1]
        # Otherwise, the ids are only the new ones.
        is_whole = getattr(arguments.get("attention_mask"), "shape", positions.shape)[-1] == wanted
        if is_whole and held >= wanted > 0 and int(positions[..., -1].min()) < held:
            raise ValueError(
                f"The cache holds {held} tokens, and the prompt has only {wanted}, as after an "
                "interrupted generate(). Pass all the text so far, crop() the cache to less than "
                "the prompt, or use a new one."
            )


class _WithScores:
    """Shows a stopping criterion the true scores, and not those of a `ForcedChoice`."""

    def __init__(self, criterion: Any, choice: ForcedChoice) -> None:
        self._criterion, self._choice = criterion, choice

    def __getattr__(self, name: str) -> Any:
        return getattr(self._criterion, name)

    def __call__(self, ids: Any, scores: Any, **options: Any) -> Any:
        return self._criterion(ids, self._choice.scores, **options)


class GeneratingModel(Mixin):
    device: Any

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("cache_implementation") == "paged":
            kwargs = batching.checked_for_generate(self, args, kwargs)
        output = super().generate(*args, **kwargs)  # type: ignore[misc]
        if self.device.type == "xpu":
            # Generation has read its tokens, so whatever the kernels found is known by now.
            get_backend(settings_of(self).backend, self.device).raise_pending()
        return output

    def generate_batch(
        self, inputs: Any, generation_config: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        # `generate` hands on all of its arguments, which are in the config too.
        is_for_generate = kwargs.get("cache_implementation") == "paged"
        if not is_for_generate:
            generation_config, kwargs = batching.with_options(self, generation_config, kwargs)
        outputs = super().generate_batch(inputs, generation_config, *args, **kwargs)  # type: ignore[misc]
        if is_for_generate:
            batching.raise_failures(outputs)
        return outputs

    def init_continuous_batching(
        self,
        generation_config: Any = None,
        continuous_batching_config: Any = None,
        workload_hints: Any = None,
    ) -> Any:
        """The manager behind `generate_batch`, which runs its steps on the fused tier."""
        return batching.manager_for(
            self, generation_config, continuous_batching_config, workload_hints
        )

    def destroy_cached_continuous_batching_manager(self) -> None:
        batching.destroy_kept(self)

    def _sample(
        self,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        _refuse_spent_cache(input_ids, generation_config, model_kwargs)
        common = input_ids, logits_processor, stopping_criteria, generation_config
        stock = super()._sample  # type: ignore[misc]
        is_own_loop = stock.__func__ is not internals.STOCK_SAMPLE
        if not (synced_gpus or is_own_loop) and loop.is_served(
            self, generation_config, model_kwargs
        ):
            return loop.decode(self, *common, streamer, model_kwargs)
        model_kwargs |= {"synced_gpus": synced_gpus, "streamer": streamer}
        if is_own_loop or stepped_decoder(self) is None or not generation_config.do_sample:
            return stock(*common, **model_kwargs)
        keeps = generation_config.return_dict_in_generate and generation_config.output_scores
        backend, length = settings_of(self).backend, input_ids.shape[1]
        choice = ForcedChoice(Processors(logits_processor, True, backend, length), bool(keeps))
        if keeps:
            stopping_criteria = StoppingCriteriaList(
                _WithScores(criterion, choice) for criterion in stopping_criteria
            )
        processors = LogitsProcessorList([choice])
        output = stock(input_ids, processors, stopping_criteria, generation_config, **model_kwargs)
        if keeps:
            output.scores = choice.scores
        return output

    def _assisted_decoding(
        self,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **kwargs: Any,
    ) -> Any:
        common = input_ids, logits_processor, stopping_criteria, generation_config
        arguments = {name: value for name, value in kwargs.items() if name not in _FOR_THE_LOOP}
        assistant, stock = kwargs.get("assistant_model"), super()._assisted_decoding  # type: ignore[misc]
        streamer, is_synced = kwargs.get("streamer"), bool(kwargs.get("synced_gpus"))
        is_served = (
            stock.__func__ is internals.STOCK_ASSISTED_DECODING
            and not is_synced
            and loop.is_served(self, generation_config, arguments)
        )
        if asks_for_head(generation_config) and head_of(self) is not None:
            if is_served and len(input_ids) == 1:
                _refuse_spent_cache(input_ids, generation_config, arguments)
                return loop.decode(self, *common, streamer, arguments, uses_head=True)
            why = "there is more than one sequence" if is_served else "this call needs the forward"
            warn_slow_path(f"generating without drafts, because {why}.")
            return self._sample(*common, is_synced, streamer, **arguments)
        if is_served and are_served(input_ids, generation_config, assistant, kwargs):
            _refuse_spent_cache(input_ids, generation_config, arguments)
            drafts = Candidates(
                self, input_ids, logits_processor, generation_config, assistant, arguments
            )
            return loop.decode(self, *common, streamer, arguments, drafts)
        _forget_repeated_prefix(input_ids, kwargs)
        try:
            return stock(*common, **kwargs)
        finally:
            _stop_recording(cache_of(kwargs))

    def _get_candidate_generator(self, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return super()._get_candidate_generator(generation_config, *args, **kwargs)  # type: ignore[misc]
        except (AttributeError, OSError, RuntimeError, ValueError) as error:
            # Transformers loads some heads that we do not, so it has had its try.
            if not asks_for_head(generation_config):
                raise
            raise ValueError(
                "use_mtp=True needs a multi-token prediction head, and this model has none. "
                "explain(model).notes tells if one was left out. Load the model from a checkpoint "
                "that has the head, or draft with prompt_lookup_num_tokens instead."
            ) from error

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        is_users = cache_of(model_kwargs) is not None
        stock = super()._prepare_cache_for_generation  # type: ignore[misc]
        result = stock(generation_config, model_kwargs, *args, **kwargs)
        if is_users and (decoder := stepped_decoder(self)) is not None and not decoder.training:
            # Before the first forward, which would be too late for our loop.
            take_over(cache_of(model_kwargs), decoder.config)
        batch = kwargs["batch_size"] if "batch_size" in kwargs else args[1]
        sequences = batch * max(generation_config.num_beams, generation_config.num_return_sequences)
        sized = (model_kwargs.get(name) for name in ("position_ids", "attention_mask"))
        tokens = next((each.shape[-1] for each in sized if isinstance(each, Tensor)), 0)
        for name in CACHE_ARGUMENTS:
            if not is_users and name in model_kwargs:
                cache = model_kwargs[name]
                model_kwargs[name] = our_cache(self, cache, self.device, sequences, tokens)
                if isinstance(model_kwargs[name], SteppedCache):
                    model_kwargs[name].is_temporary = not generation_config.return_dict_in_generate
        return result
