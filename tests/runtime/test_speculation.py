"""Drafts change neither the text, nor its distribution, nor what is left in the cache."""

from copy import deepcopy

import pytest
import torch
import transformers

from census import tiny_model
from support import CACHE, cache_of, greedy, ids_of, tiny
from xpu_llm import optimize_model
from xpu_llm.patches.generation.candidates import Candidates
from xpu_llm.runtime.speculation import Speculation

IDS = ids_of(1, 5).repeat(1, 3) % 80
MODELS = {
    "llama": tiny,
    "sliding": lambda: tiny("mistral", sliding_window=6),
    "recurrent": lambda: tiny_model("qwen3_5_text"),
}
KEPT = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}


@pytest.fixture
def checked(monkeypatch):
    """How many drafts were taken, for each step that checked some."""
    close, taken = Speculation.close, []

    def spy(self):
        taken.extend([self._taken] * self._is_open)
        close(self)

    monkeypatch.setattr(Speculation, "close", spy)
    return taken


def drafting(way, family, missed=IDS[0, :0]):
    """The assistant is the model itself, but never drafts the tokens `missed`."""
    if way == "lookup":
        return {"prompt_lookup_num_tokens": 4}
    draft = MODELS[family]()
    draft.lm_head.weight = torch.nn.Parameter(draft.lm_head.weight.index_fill(0, missed, 0))
    optimize_model(draft, None)
    draft.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    return {"assistant_model": draft}


@pytest.mark.parametrize("way", ["lookup", "assistant"])
@pytest.mark.parametrize("family", MODELS)
def test_the_text_the_logits_and_the_cache_are_those_without_drafts(family, way, checked):
    model = optimize_model(MODELS[family](), None)
    plain = greedy(model, IDS, 30, **KEPT)
    drafted = greedy(model, IDS, 30, **KEPT, **drafting(way, family, plain.sequences[0, -11]))
    assert checked and torch.equal(drafted.sequences, plain.sequences)
    assert way == "lookup" or (max(checked) == 3 and min(checked) < 3)
    torch.testing.assert_close(drafted.logits, plain.logits, atol=1e-4, rtol=1e-3)
    assert not any(layer.record_past for layer in cache_of(drafted).layers)
    more = [
        greedy(model, each.sequences, 5, eos_token_id=None, **{CACHE: cache_of(each)})
        for each in (plain, drafted)
    ]
    assert torch.equal(*more)


@pytest.mark.parametrize("longest", [4, 11], ids=["static", "forward"])
@pytest.mark.parametrize(
    "family", ["lfm2", "granitemoehybrid", "kimi_linear", "gemma4_text", "opt"]
)
def test_any_number_of_drafts_can_be_taken_back(family, longest, checked, monkeypatch):
    model = optimize_model(tiny_model(family), None)
    plain = greedy(model, IDS, 45, **KEPT)

    def draft(self, ids, right, made):
        drafts = plain.sequences[:, ids.shape[1] :][:, : longest - len(checked) % 4].clone()
        drafts[:, len(checked) % 5 :] = 1
        return drafts, None

    monkeypatch.setattr(Candidates, "__call__", draft)
    drafted = greedy(model, IDS, 45, prompt_lookup_num_tokens=1, **KEPT)
    assert torch.equal(drafted.sequences, plain.sequences) and len(set(checked)) > 3
    torch.testing.assert_close(drafted.logits, plain.logits, atol=1e-4, rtol=1e-3)


def test_prompt_lookup_leaves_a_seed_its_text(checked):
    model = optimize_model(tiny(), None)

    def text(**options):
        torch.manual_seed(0)
        options |= {"do_sample": True, "top_k": 2, "repetition_penalty": 0.3, "max_new_tokens": 40}
        return model.generate(IDS, **options)

    assert torch.equal(text(), text(prompt_lookup_num_tokens=3)) and any(checked)


def test_sampled_drafts_leave_the_distribution():
    wanted, proposed = torch.randn(2, 1, 6) * 2
    wanted[0, 0] = proposed[0, 1] = -torch.inf

    class Steps:
        def check(self, drafts):
            return torch.zeros(1, 2, 6)

    average, accepted = 0, 0
    for token, chance in enumerate(proposed[0].softmax(0)):
        if chance:
            speculation = Speculation(
                Steps(), lambda *_, t=token: (torch.tensor([[t]]), proposed[None])
            )
            speculation.logits(IDS, 0)
            chances = speculation.favouring_draft(wanted)[0].exp()
            average, accepted = average + chance * chances, accepted + chance * chances[token]
    torch.testing.assert_close(average, wanted[0].softmax(0))
    torch.testing.assert_close(accepted, wanted.softmax(1).minimum(proposed.softmax(1)).sum())


def test_an_assistant_that_is_the_model_has_every_sampled_draft_taken(checked):
    model = optimize_model(tiny(), None)
    torch.manual_seed(0)
    draft = optimize_model(tiny(), None)
    draft.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    options = {"do_sample": True, "top_k": 30, "temperature": 1.5, "eos_token_id": None}
    model.generate(IDS, max_new_tokens=21, assistant_model=draft, **options)
    assert checked == [3] * 5


def test_a_reused_cache_is_not_computed_again(runs, checked):
    model = optimize_model(tiny(), None)
    cache, expected = cache_of(model(IDS[:, :-2])), greedy(model, IDS, 9)
    cache.crop = lambda count, crop=cache.crop: crop(count) if count > -5 else pytest.fail("lost")
    assert torch.equal(
        greedy(model, IDS, 9, prompt_lookup_num_tokens=4, **{CACHE: cache}), expected
    )
    assert runs.fused


@pytest.mark.parametrize("family", MODELS)
def test_a_streamer_that_raises_leaves_no_draft_in_the_cache(family, checked):
    class Stopping(transformers.generation.BaseStreamer):
        count = 0

        def put(self, tokens):
            self.count += 1
            if self.count == 3:
                raise KeyboardInterrupt

    model = optimize_model(MODELS[family](), None)
    cache = cache_of(model(IDS[:, :2]))
    with pytest.raises(KeyboardInterrupt):
        options = drafting("assistant", family, torch.tensor(0))
        greedy(model, IDS, 9, streamer=Stopping(), **{CACHE: cache}, **options)
    assert checked == [0] and cache.get_seq_length() == IDS.shape[1] + 1


def test_an_assistant_draws_from_the_scores_that_it_gives(monkeypatch):
    stock, seen = tiny(vocab_size=2000).bfloat16(), []
    # Many ties, of which top-p in the op keeps more than Transformers' does.
    stock.lm_head.weight.data = stock.lm_head.weight[:40].repeat(50, 1)
    model, draft = (optimize_model(deepcopy(stock), each) for each in (None, "sym_int4"))
    favouring = Speculation.favouring_draft

    def spy(self, scores):
        if self._scores is not None and self._taken < len(self._drafts):
            seen.append(self._scores[0, self._taken, self._drafts[self._taken]].isfinite())
        return favouring(self, scores)

    monkeypatch.setattr(Speculation, "favouring_draft", spy)
    options = {"do_sample": True, "top_p": 0.3, "top_k": 0, "eos_token_id": None}
    model.generate(IDS, max_new_tokens=40, assistant_model=draft, **options)
    assert len(seen) > 10 and all(seen)
