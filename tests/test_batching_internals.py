"""Each name in Transformers' continuous batching that we rely on is still where it was."""

import inspect

import pytest

from batching_support import configs, needs_batching
from support import tiny
from xpu_llm import optimize_model

pytestmark = needs_batching


@pytest.mark.parametrize(
    ("owner", "name", "parameters"),
    [
        ("Manager", "_get_batch_processor", []),
        ("Manager", "_generation_step", []),
        ("Manager", "switch_to_cb_friendly_attn", ["model", "auto_switch_to_flash"]),
        ("Processor", "_update_tp_group_state", []),
        ("Processor", "_generation_step", ["model"]),
        ("Processor", "_handle_request_error", ["error", "state"]),
        ("Processor", "update_batch", []),
        ("Processor", "reset", []),
        ("Blocks", "can_hold_request", ["num_tokens"]),
        ("Blocks", "search_prefix_match", ["request_id", "prompt_ids"]),
        ("Blocks", "count_new_complete_blocks", ["state", "request_len"]),
        ("Blocks", "prepare_fork_request", ["src_state", "dst_req_ids", "copy_src_and_dst"]),
        ("Blocks", "perform_cache_copy", ["copy_src_and_dst"]),
        ("Blocks", "release_memory", []),
        ("Blocks", "restore_memory", []),
    ],
)
def test_the_methods_that_we_override(owner, name, parameters):
    from xpu_llm.internals import batching

    method = getattr(getattr(batching, owner), name)
    assert list(inspect.signature(method).parameters)[1:] == parameters


def test_the_block_manager_counts_our_pages_and_holds_no_memory():
    manager = optimize_model(tiny()).init_continuous_batching(**configs(num_blocks=3))
    manager.add_request([1] * 12)
    state, processor = manager.input_queue.get(), manager.batch_processor
    cache = processor.cache
    assert cache.cache_tensor.is_meta and processor.inputs_and_outputs.attention_mask is None
    assert cache.can_store_request_tokens(state, 12) and cache.compute_free_capacity() == 0
    assert sorted(cache.pages_of(state.request_id)) == [0, 1, 2]


def test_a_request_that_starts_again_keeps_its_prompt():
    from xpu_llm.internals import batching

    model = optimize_model(tiny())
    manager = model.init_continuous_batching(**configs())
    manager.add_request([1, 2, 3], "name")
    state, scheduler = manager.input_queue.get(), manager.batch_processor.scheduler
    state.generated_tokens = [4]
    batching.start_again(scheduler, state)
    again = scheduler.waiting_requests["name"]
    assert again.initial_tokens == [1, 2, 3, 4] and batching.prompt_length(again) == 3
    assert state.to_generation_output().is_finished()

    manager.start()
    manager.stop(keep_for_next_session=True)
    assert batching.cached_manager(model) is manager is model.init_continuous_batching()
