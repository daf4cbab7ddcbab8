"""Runs requests through continuous batching, and compares them with solo runs."""

import pytest
import torch
import transformers

from support import EXACT, greedy, ids_of

NEW = 5


def prompts_of(*lengths):
    return [ids_of(length, seed=seed).tolist() for seed, length in enumerate(lengths)]


def configs(new=NEW, generation=None, **options):
    """Small pages and steps, so that prompts are cut up and mixed with decoding."""
    sizes = {"page_size": 4, "num_blocks": 64, "max_batch_tokens": 20, "return_logprobs": True}
    generation = {"do_sample": False, "max_new_tokens": new} | (generation or {})
    return {
        "generation_config": transformers.GenerationConfig(**generation),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(**sizes | options),
    }


def batched(model, prompts, *args, **options):
    return list(model.generate_batch(prompts, **configs(*args, **options)).values())


def finished(manager, count=1):
    """The next `count` requests to end, by their ids."""
    outputs = {}
    while len(outputs) < count:
        output = manager.get_result(timeout=30)
        assert output is not None
        if output.is_finished():
            outputs[output.request_id] = output
    return outputs


def assert_as_alone(outputs, stock, new=NEW):
    for output in outputs:
        assert output.error is None
        # A dynamic rope remembers its longest sequence until it gets a short one.
        stock(torch.ones(1, 1, dtype=torch.int64))
        options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        alone = greedy(stock, torch.tensor([output.prompt_ids]), new, eos_token_id=None, **options)
        assert output.generated_tokens == alone.sequences[0, -new:].tolist()
        expected = torch.cat(alone.logits).log_softmax(1).amax(1)
        assert output.logprobs == pytest.approx(expected.tolist(), abs=EXACT)
