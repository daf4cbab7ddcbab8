"""Drawn configs, masks, positions and cache operations: the fused tier against stock."""

import copy

import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support import CACHE, EXACT, error, ids_of, pair, tiny
from xpu_llm import optimize_model
from xpu_llm.kv import CACHES, DynamicNormalCache

_FAMILIES = [
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "starcoder2",
    "gemma2",
    "phi3",
    "gpt_neox",
    "opt",
]
_ROPES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 16},
]


@st.composite
def models(draw):
    family = draw(st.sampled_from(_FAMILIES))
    kv_heads, group = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 5]))
    dim = draw(st.sampled_from([8, 16, 24, 80]))
    sizes = {
        "num_hidden_layers": draw(st.integers(1, 3)),
        "num_attention_heads": kv_heads * group,
        "num_key_value_heads": kv_heads,
        "head_dim": dim,
        "hidden_size": kv_heads * group * dim,
        "intermediate_size": draw(st.integers(1, 70)),
        "tie_word_embeddings": draw(st.booleans()),
    }
    if family in ("mistral", "starcoder2", "gemma2", "phi3"):
        sizes["sliding_window"] = draw(st.sampled_from([2, 5, 16, 4096]))
    if family in ("llama", "qwen2", "qwen3"):
        sizes["rope_parameters"] = draw(st.sampled_from(_ROPES)) | {"rope_theta": 500.0}
    if family == "opt":
        sizes |= {"ffn_dim": 40, "word_embed_proj_dim": sizes["hidden_size"]}
    return family, sizes


_FEEDS = st.tuples(
    st.just("feed"),
    st.sampled_from([1, 1, 1, 2, 5, 17, 140]),
    st.sampled_from(["full", "full", "left", "holes"]),
    st.sampled_from([None, "counted", "shifted", "scattered"]),
    st.sampled_from(["ids", "ids", "embeds", "last"]),
)
_CHANGES = st.one_of(
    st.tuples(st.just("crop"), st.integers(1, 6)),
    st.tuples(
        st.sampled_from(["select", "reorder"]), st.lists(st.integers(0, 5), min_size=1, max_size=3)
    ),
    st.tuples(st.sampled_from(["repeat", "copy", "convert", "restart", "branch", "branch"])),
)


class Conversation:
    """The same calls to both models, each with its own kind of cache."""

    def __init__(self, models, rows, seed):
        self.models, self.generator = models, torch.Generator().manual_seed(seed)
        self.mask = torch.ones(rows, 0, dtype=torch.long)
        self.restart()

    def restart(self):
        # Without a config no layer drops a key, so any crop is allowed.
        self.caches, self.mask = (
            [DynamicNormalCache(), transformers.DynamicCache()],
            self.mask[:, :0],
        )

    def _draw(self, high, *shape):
        return torch.randint(high, shape, generator=self.generator)

    def feed(self, count, masking, positions, kind):
        rows, past = self.mask.shape
        new = {
            "full": torch.ones(rows, count, dtype=torch.long),
            "left": (torch.arange(count) >= self._draw(count, rows, 1)).long(),
            "holes": self._draw(3, rows, count).clamp(max=1),
        }[masking]
        self.mask, ids = torch.cat([self.mask, new], 1), 1 + self._draw(200, rows, count)
        call = {"attention_mask": None if self.mask.all() and count % 2 else self.mask}
        call["position_ids"] = {
            None: None,
            "counted": (self.mask.cumsum(1) - 1).clamp_min(0)[:, past:],
            "shifted": torch.arange(past, past + count)[None] + 100,
            "scattered": self._draw(300, rows, count),
        }[positions]
        if kind == "embeds":
            call["inputs_embeds"] = self.models[1].get_input_embeddings()(ids)
        else:
            call |= {"input_ids": ids, "logits_to_keep": int(kind == "last")}
        actual, expected = (
            model(**call, **{CACHE: cache}).logits
            for model, cache in zip(self.models, self.caches, strict=True)
        )
        real = new[:, -actual.shape[1] :].bool()
        assert actual.isfinite().all()
        assert not real.any() or error(actual[real], expected[real]) < EXACT

    def crop(self, count):
        if count < self.mask.shape[1]:
            self.mask = self.mask[:, :-count]
            self._each("crop", -count)

    def _each(self, method, argument):
        for cache in self.caches:
            getattr(cache, method)(argument)

    def select(self, rows, method="batch_select_indices"):
        rows = torch.tensor(rows) % len(self.mask)
        self.mask = self.mask[rows]
        self._each(method, rows)

    def reorder(self, rows):
        self.select(rows, "reorder_cache")

    def branch(self):
        """As beam search does, which keeps the number of rows."""
        self.reorder(self._draw(len(self.mask), len(self.mask)).tolist())

    def repeat(self):
        if len(self.mask) < 4:
            self.mask = self.mask.repeat_interleave(2, 0)
            self._each("batch_repeat_interleave", 2)

    def copy(self):
        self.caches = copy.deepcopy(self.caches)

    def convert(self):
        self.caches[0] = DynamicNormalCache.from_legacy_cache(self.caches[1])


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    model=models(),
    rows=st.integers(1, 3),
    seed=st.integers(0, 99),
    rounds=st.lists(st.tuples(_FEEDS, st.lists(_CHANGES, max_size=2)), min_size=2, max_size=5),
)
def test_any_conversation_matches_stock(model, rows, seed, rounds, runs):
    family, sizes = model
    conversation = Conversation(pair(tiny(family, **sizes)), rows, seed)
    for feed, changes in rounds:
        runs.clear()
        for name, *arguments in [feed, *changes]:
            getattr(conversation, name)(*arguments)
        assert set(runs.fused) == {"cpu"}


@pytest.mark.parametrize("kv_cache", CACHES)
@pytest.mark.parametrize("count", [1, 19])
def test_nan_in_unused_slots_of_a_cache(kv_cache, count, backend, runs):
    model, cache = optimize_model(tiny(), backend=backend), CACHES[kv_cache]()
    model(ids_of(2, 37), **{CACHE: cache})
    expected = model(ids_of(2, count), **{CACHE: copy.deepcopy(cache)}).logits
    for layer in cache.layers:
        for part in filter(torch.is_tensor, layer.pages.parts):
            # All ones is a NaN in every float format.
            part.view(torch.uint8)[:, :, 37 * (part.itemsize if part.ndim == 3 else 1) :] = 255
    runs.clear()
    assert torch.equal(model(ids_of(2, count), **{CACHE: cache}).logits, expected)
    assert set(runs.fused) == {backend}
