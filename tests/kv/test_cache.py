import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicCache, StaticCache

from support import CACHE, EXACT, cache_of, error, ids_of, pair, tiny
from xpu_llm.kv import (
    CACHES,
    DynamicFp8Cache,
    DynamicFp8E5m2Cache,
    DynamicInt8Cache,
    DynamicNormalCache,
    cache_name,
)
from xpu_llm.kv.storage import GROWTH_STEP

each_kind = pytest.mark.parametrize("kind", CACHES.values())
# The most that rounding changes a value, as a share of the largest in its head.
ROUNDING = {
    DynamicNormalCache: 0,
    DynamicFp8Cache: 1 / 16,
    DynamicFp8E5m2Cache: 1 / 8,
    DynamicInt8Cache: 1 / 128,
}
LOGIT_ERROR = {
    DynamicNormalCache: EXACT,
    DynamicFp8Cache: 0.15,
    DynamicFp8E5m2Cache: 0.3,
    DynamicInt8Cache: 0.04,
}


def states(count, batch=2):
    """Tokens of very different sizes, so that a scale that goes astray shows."""
    return torch.randn(batch, 2, count, 8) * (3 * torch.randn(batch, 2, count, 1)).exp()


def assert_holds(actual, expected, kind):
    assert actual.shape == expected.shape
    step = expected.abs().amax(-1, keepdim=True) * ROUNDING[kind]
    assert ((actual - expected).abs() <= step).all()


_OPERATIONS = st.lists(
    st.tuples(st.sampled_from(["add", "crop", "reorder", "repeat", "select"]), st.integers(1, 300)),
    max_size=8,
)


@each_kind
@given(operations=_OPERATIONS)
def test_any_operations_leave_what_a_stock_cache_holds(kind, operations):
    torch.manual_seed(0)
    ours, stock = kind(), DynamicCache()
    for name, number in [("add", 3), *operations]:
        batch = len(stock.layers[0].keys) if stock.layers else 2
        rows = torch.randint(batch, (batch if name == "reorder" else 2,))
        new = states(number, batch), states(number, batch)
        removed = min(number, stock.get_seq_length() - 1)
        for cache in (ours, stock):
            if name == "add":
                cache.update(*new, 0)
            elif name == "crop" and removed:
                cache.crop(-removed)
            elif name == "reorder":
                cache.reorder_cache(rows)
            elif name == "select":
                cache.batch_select_indices(rows)
            elif name == "repeat" and batch < 5:
                cache.batch_repeat_interleave(2)
        assert ours.get_seq_length() == stock.get_seq_length()
        assert_holds(ours.layers[0].keys, stock.layers[0].keys, kind)
        assert_holds(ours.layers[0].values, stock.layers[0].values, kind)


@each_kind
def test_growth_is_in_steps(kind):
    cache, sizes = kind(), set()
    for _ in range(3 * GROWTH_STEP):
        cache.update(states(1), states(1), 0)
        sizes.add(cache.nbytes)
    assert len(sizes) == 3


@each_kind
def test_five_tokens_where_there_is_room_for_one(kind):
    cache, keys = kind(), states(GROWTH_STEP + 4)
    for part in keys.split([1, GROWTH_STEP - 2, 5], 2):
        cache.update(part, part, 0)
    assert_holds(cache.layers[0].keys, keys, kind)


@each_kind
def test_a_sliding_layer_keeps_only_its_window(kind):
    ours, _ = pair(tiny("starcoder2", sliding_window=8))
    cache = kind(config=ours.config)
    ours(ids_of(1, 4), **{CACHE: cache})
    small = cache.nbytes
    ours(ids_of(1, 1800), **{CACHE: cache})
    assert cache.nbytes <= 3 * small
    assert cache.get_seq_length() == 1804 and cache.layers[0].keys.shape[2] == 7
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-1000)
    assert [layer.get_seq_length() for layer in cache.layers] == [1804, 1804]


def test_fp8_takes_a_byte_for_each_value_and_four_for_each_scale():
    normal, fp8 = DynamicNormalCache(), DynamicFp8Cache()
    keys = torch.randn(1, 2, 5, 64).half()
    normal.update(keys, keys, 0), fp8.update(keys, keys, 0)
    assert fp8.nbytes * 128 == normal.nbytes * 68
    assert fp8.layers[0].pages.keys.dtype == torch.float8_e4m3fn


@each_kind
@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("source", ["stock", "tuples", "ours"])
def test_a_converted_cache_continues_the_sequence(kind, source, window, runs):
    ours, stock = pair(tiny("starcoder2", sliding_window=window))
    ids = ids_of(2, 10)
    old = cache_of((ours if source == "ours" else stock)(ids[:, :9]))
    if source == "tuples":
        whole = cache_of(stock(ids[:, :9], **{CACHE: DynamicCache()}))
        old = tuple((layer.keys, layer.values) for layer in whole.layers)
    cache = kind.from_legacy_cache(old)
    assert type(cache) is kind and cache.get_seq_length() == 9
    runs.clear()
    actual = ours(ids[:, 9:], **{CACHE: cache}).logits
    assert runs.fused == ["cpu"]
    assert error(actual, stock(ids).logits[:, 9:]) < LOGIT_ERROR[kind]
    assert source == "tuples" or old.get_seq_length() == 9


@each_kind
def test_contents_come_back_as_plain_floats(kind):
    pairs = [(states(5).half(), states(5).half()) for _ in range(2)]
    back = kind.from_legacy_cache(pairs).to_legacy_cache()
    for actual, expected in zip(sum(back, ()), sum(pairs, ()), strict=True):
        assert type(actual) is torch.Tensor and actual.dtype == torch.float16
        assert_holds(actual, expected, kind)


def _pickled(cache):
    return pickle.loads(pickle.dumps(cache))


def _shallow(cache):
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    return twin


@each_kind
def test_keys_that_were_read_survive_a_crop(kind):
    cache, keys = kind(), states(6)
    cache.update(keys, keys, 0)
    snapshot = cache.layers[0].keys
    cache.crop(-2)
    cache.update(states(2), states(2), 0)
    assert_holds(snapshot, keys, kind)


def test_a_cache_that_moves_to_shared_memory():
    ours, stock = pair(tiny())
    ids, cache = ids_of(1, 5), DynamicNormalCache()
    for token in range(5):
        if token == 4:
            cache.layers[0].keys.share_memory_()
        ours(ids[:, token : token + 1], **{CACHE: cache})
    assert error(cache.layers[0].keys, cache_of(stock(ids)).layers[0].keys) < EXACT


@each_kind
@pytest.mark.parametrize("duplicate", [copy.deepcopy, _pickled, _shallow])
def test_a_copy_is_independent(kind, duplicate):
    ours, _ = pair(tiny())
    cache = kind()
    ours(ids_of(1, 5), **{CACHE: cache}), ours(ids_of(1, 1), **{CACHE: cache})
    twin = duplicate(cache)
    expected = ours(ids_of(1, 1, seed=1), **{CACHE: cache}).logits
    cache.crop(-4)
    ours(ids_of(1, 4, seed=2), **{CACHE: cache})
    assert torch.equal(ours(ids_of(1, 1, seed=1), **{CACHE: twin}).logits, expected)


@each_kind
def test_assigned_keys_and_values_take_effect(kind):
    cache, keys = kind(), states(9)
    cache.update(keys, keys, 0)
    layer = cache.layers[0]
    layer.keys, layer.values = layer.keys[:, :, 4:], layer.values[:, :, 4:]
    layer.values[:, :, 0] = 0
    assert cache.get_seq_length() == 5
    assert_holds(layer.keys, keys[:, :, 4:], kind)
    assert not layer.values[:, :, 0].any()


@each_kind
def test_a_cache_made_in_inference_mode_works_outside_it(kind):
    cache = kind()
    with torch.inference_mode():
        cache.update(states(2), states(2), 0)
    assert cache.update(states(1), states(1), 0)[0].shape[2] == 3


@each_kind
def test_a_cache_of_another_batch_or_model_is_refused(kind):
    ours, _ = pair(tiny())
    cache = kind()
    ours(ids_of(2, 3), **{CACHE: cache})
    with pytest.raises(ValueError, match="holds 2 sequences, and got 3"):
        ours(ids_of(3, 1), **{CACHE: cache})
    with pytest.raises(ValueError, match="cache"):
        pair(tiny(num_key_value_heads=3))[0](ids_of(2, 1), **{CACHE: cache})
    assert cache.get_seq_length() == 3
    with pytest.raises(TypeError, match="StaticCache"):
        kind.from_legacy_cache(StaticCache(ours.config, 8))


@pytest.mark.parametrize("device", ["cpu", "xpu"])
@pytest.mark.parametrize("sequences", [1, 8, 64])
def test_auto_does_not_change_with_the_batch(device, sequences):
    assert cache_name("auto", torch.device(device), sequences) == "normal"
