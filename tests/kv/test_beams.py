"""Beam search reorders a cache through a table, and everything else still sees plain rows."""

import copy
import pickle
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache

from support import CACHE, EXACT, error, greedy, ids_of, left_padded, pair, tiny
from xpu_llm import optimize_model
from xpu_llm.kv import CACHES, DynamicInt8Cache, DynamicNormalCache
from xpu_llm.kv.beams import PAGE_TOKENS
from xpu_llm.kv.storage import GROWTH_STEP

_MODELS = {
    "full": ("llama", {}),
    "sliding": ("starcoder2", {"sliding_window": 70}),
    "mixed": ("gemma2", {"sliding_window": 70, "head_dim": 16}),
}


def model_of(kind):
    family, options = _MODELS[kind]
    return tiny(family, **options)


def addresses(cache):
    return [
        part.data_ptr() for layer in cache.layers for part in layer.pages.parts if part is not None
    ]


class Watched(DynamicNormalCache):
    """Notes, for each reorder, whether the storage stayed and whether rows now share pages."""

    def reorder_cache(self, beam_idx):
        before = addresses(self)
        super().reorder_cache(beam_idx)
        self.reorders.append((addresses(self) == before, self.layers[0].ancestry is not None))


@pytest.mark.parametrize("kind", _MODELS)
def test_beam_search_matches_stock_and_leaves_the_storage(kind, backend, runs):
    ours, stock = pair(model_of(kind), backend=backend)
    # The beams cross from one page into the next.
    ids, mask = left_padded([2 * PAGE_TOKENS - 5, 90])
    options = {"attention_mask": mask, "num_beams": 3, "num_return_sequences": 3}
    options |= {"return_dict_in_generate": True, "output_scores": True}
    cache = Watched(config=ours.config)
    cache.reorders = []
    actual, expected = greedy(ours, ids, **options, **{CACHE: cache}), greedy(stock, ids, **options)
    assert torch.equal(actual.sequences, expected.sequences)
    assert error(actual.sequences_scores, expected.sequences_scores) < EXACT
    assert cache.reorders == [(True, True)] * 12 and set(runs.fused) == {backend}
    assert error(cache.layers[-1].values[:3], expected[CACHE].layers[-1].values[:3]) < EXACT


@pytest.mark.parametrize("name", ["fp8", "int8"])
def test_8_bit_pages_give_what_copied_rows_give(name, backend, runs):
    model = optimize_model(tiny(), None, backend=backend)
    cache = CACHES[name]()
    model(ids_of(3, PAGE_TOKENS + 62), **{CACHE: cache})
    copied, before = copy.deepcopy(cache), addresses(cache)
    for step, rows in enumerate(torch.tensor([[2, 0, 0], [1, 2, 0], [0, 0, 2], [2, 1, 1]])):
        cache.reorder_cache(rows), copied.batch_select_indices(rows)
        ids = ids_of(3, 1, seed=step)
        actual, expected = (model(ids, **{CACHE: each}).logits for each in (cache, copied))
        assert error(actual, expected) < EXACT
    assert addresses(cache) == before and cache.layers[0].ancestry is not None
    assert set(runs.fused) == {backend}


class CountsBytes(TorchDispatchMode):
    """Of the tensors that ops make. Whatever is copied between rows is first gathered into one."""

    made = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if torch.is_tensor(result) and func._schema.returns[0].alias_info is None:
            self.made += result.nbytes
        return result


@pytest.mark.parametrize("kind", _MODELS)
def test_a_reorder_moves_no_more_for_a_longer_context(kind):
    model, moved = optimize_model(model_of(kind), None), []
    for pages in (2, 12):
        cache = DynamicInt8Cache(config=model.config)
        model(ids_of(3, pages * PAGE_TOKENS + 5), **{CACHE: cache})
        for _ in range(2):
            with CountsBytes() as counter:
                cache.reorder_cache(torch.tensor([1, 2, 2]))
            before = addresses(cache)
            model(ids_of(3, 1), **{CACHE: cache})
        assert addresses(cache) == before
        moved.append(counter.made)
    assert 0 < moved[0] == moved[1]


class Beams:
    """The same operations on our cache, between fused steps, and on a stock one."""

    def __init__(self, kind, seed):
        self.models, self.draw, self.rows = pair(model_of(kind)), random.Random(seed), 3
        self.caches = [DynamicNormalCache(config=self.models[0].config), DynamicCache()]
        if seed % 2:
            self.caches[0].activate_past_recording()
        self.can_crop, self.views = seed % 2 or kind == "full", []
        self.feed(GROWTH_STEP - 70)

    def feed(self, count=None, **options):
        ids = ids_of(self.rows, count or 1, seed=self.draw.randrange(99))
        actual, expected = (
            model(ids, **{CACHE: cache}, **options).logits
            for model, cache in zip(self.models, self.caches, strict=True)
        )
        assert error(actual, expected) < EXACT

    def feed_many(self):
        self.feed(self.draw.choice([5, 70, 130]))

    def feed_modules(self):
        self.feed(2, output_hidden_states=True)

    def feed_layers(self):
        """A mask for each query has the layers run one at a time."""
        past = self.caches[0].get_seq_length()
        if not any(self.caches[0].is_sliding):
            mask = torch.ones(self.rows, 1, 2, past + 2, dtype=torch.bool).tril(past)
            self.feed(2, attention_mask=mask)

    def reorder(self, count=None, lowest=0):
        rows = [self.draw.randrange(lowest, self.rows) for _ in range(count or self.rows)]
        self.caches[0].reorder_cache(torch.tensor(rows))
        self.caches[1].reorder_cache(torch.tensor(rows) % self.rows)
        self.rows = len(rows)

    def reorder_oddly(self):
        self.reorder(self.draw.randint(2, 4), -self.rows)

    def crop(self):
        if self.can_crop:
            self.feed(70)
            self.reorder()
            for cache in self.caches:
                cache.crop(-66)

    def read(self):
        index = self.draw.randrange(2)
        keys, stock = (cache.layers[index].keys for cache in self.caches)
        self.views.append((keys, stock[:, :, -keys.shape[2] :]))

    def duplicate(self):
        how = self.draw.choice(
            [
                copy.deepcopy,
                lambda cache: pickle.loads(pickle.dumps(cache)),
                DynamicNormalCache.from_legacy_cache,
            ]
        )
        self.caches[0] = how(self.caches[0])


@pytest.mark.filterwarnings("ignore::xpu_llm.SlowPathWarning")
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("kind", _MODELS)
def test_any_other_use_of_a_reordered_cache(kind, seed):
    beams = Beams(kind, seed)
    uses = [beams.feed_many, beams.feed_many, beams.feed_modules, beams.feed_layers, beams.crop]
    uses += [beams.reorder_oddly, beams.read, beams.read, beams.duplicate, beams.duplicate]
    beams.draw.shuffle(uses)
    for use in uses:
        # The first reorder after some uses is a copy.
        for _ in range(20):
            beams.reorder(), beams.feed()
            if beams.caches[0].layers[0].ancestry is not None:
                break
        else:
            pytest.fail("The cache no longer reorders through its table.")
        use(), beams.feed()
    assert all(error(keys, expected) < EXACT for keys, expected in beams.views)


def test_what_update_returned_survives_a_reorder():
    cache, states = DynamicNormalCache(), torch.randn(2, 2, 70, 8)
    keys, _ = cache.update(states, states, 0)
    for _ in range(3):
        cache.reorder_cache(torch.tensor([1, 0]))
    assert torch.equal(keys, states) and torch.equal(cache.layers[0].keys, states.flip(0))
    with pytest.raises(IndexError):
        cache.reorder_cache(torch.tensor([0, 2]))


def test_a_layer_that_is_read_without_its_window_has_no_empty_slots():
    model = optimize_model(model_of("mixed"), None)
    cache = DynamicNormalCache(config=model.config)
    model(ids_of(2, 900), **{CACHE: cache})
    cache.reorder_cache(torch.tensor([1, 0]))
    model(ids_of(2, 1), **{CACHE: cache})
    sliding = cache.layers[0]
    assert sliding.pages.first == 0
    pages = sliding.reserve(1)
    assert torch.equal(pages.keys[:, :, : 901 - pages.first], sliding.keys)
