"""Our loop against Transformers' own, on the same optimized model."""

import functools

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from census import tiny_model
from support import CACHE, cache_of, greedy, ids_of, left_padded, pair, tiny
from xpu_llm import SlowPathWarning, optimize_model
from xpu_llm.backends.boundary import Encoder
from xpu_llm.patches.generation import loop
from xpu_llm.patches.generation.processors import Processors
from xpu_llm.patches.guards import Guards

IDS, MASK = left_padded([2, 6, 4])


@pytest.fixture
def both_loops(monkeypatch):
    """Gives what `generate` returns from our loop, and from the stock one."""
    decode, calls = loop.decode, []
    monkeypatch.setattr(loop, "decode", lambda *args: calls.append(1) or decode(*args))

    def run(generate, is_ours=True):
        calls.clear()
        torch.manual_seed(0)
        ours = generate()
        assert bool(calls) == is_ours
        with monkeypatch.context() as patch:
            patch.setattr(loop, "is_served", lambda *args: False)
            torch.manual_seed(0)
            return ours, generate()

    return run


class Recorder:
    """A streamer, a logits processor and a stopping criterion, which notes all that it is given."""

    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(("put", tokens.dtype, tokens.tolist()))

    def end(self):
        self.seen.append("end")

    def process(self, ids, scores):
        self.seen.append(("process", ids.tolist(), scores.tolist()))
        return scores.roll(1, -1)

    def should_stop(self, ids, scores, **kwargs):
        self.seen.append(("stop", ids.tolist(), scores and len(scores)))
        return ids[:, -1] % 5 == 0


OPTIONS = {
    "plain": {},
    "end_tokens": {"eos_token_id": list(range(1, 50)), "pad_token_id": 7},
    "penalties": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 3},
    "sampled": {"do_sample": True, "top_k": 20, "top_p": 0.8, "num_return_sequences": 2},
    "chunked": {"prefill_chunk_size": 4},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_everything_that_is_returned(options, dtype, both_loops):
    model = optimize_model(tiny().to(dtype))
    options = options | dict.fromkeys(
        ["return_dict_in_generate", "output_scores", "output_logits"], True
    )
    ours, stock = both_loops(
        lambda: model.generate(IDS, attention_mask=MASK, max_new_tokens=9, **options)
    )
    assert type(ours) is type(stock) and ours.keys() == stock.keys()
    assert torch.equal(ours.sequences, stock.sequences)
    for name in ("scores", "logits"):
        assert type(ours[name]) is tuple
        assert torch.equal(torch.stack(ours[name]), torch.stack(stock[name]))
    assert torch.equal(cache_of(ours).layers[1].keys, cache_of(stock).layers[1].keys)


@pytest.mark.parametrize("options", [{}, {"eos_token_id": 1}], ids=str)
def test_streamers_processors_and_criteria_see_the_same(options, both_loops):
    model = optimize_model(tiny())

    def generate():
        recorder = Recorder()
        plugins = {
            "logits_processor": [recorder.process],
            "stopping_criteria": [recorder.should_stop],
        }
        tokens = greedy(model, IDS, attention_mask=MASK, streamer=recorder, **plugins, **options)
        return tokens.tolist(), recorder.seen

    ours, stock = both_loops(generate)
    assert ours == stock


def test_the_repetition_penalty_without_kept_scores(both_loops):
    model = optimize_model(tiny())
    ours, stock = both_loops(lambda: greedy(model, IDS, 40, repetition_penalty=1.3))
    assert torch.equal(ours, stock) and not torch.equal(ours, greedy(model, IDS, 40))


def test_a_prompt_of_embeddings(both_loops):
    model, embeddings = optimize_model(tiny()), torch.randn(2, 3, 96)
    assert torch.equal(
        *both_loops(lambda: model.generate(inputs_embeds=embeddings, max_new_tokens=6))
    )


@pytest.mark.parametrize("name", ["", "model", "lm_head"])
def test_hooks_see_every_step(name):
    model, calls = optimize_model(tiny()), []
    model.get_submodule(name).register_forward_hook(lambda *args: calls.append(1))
    greedy(model, ids_of(1, 3), 6)
    assert len(calls) == 6


@pytest.mark.filterwarnings("ignore::xpu_llm.SlowPathWarning")
@pytest.mark.parametrize("stock_class", [False, True])
def test_a_patch_of_the_class_sees_every_step(stock_class, monkeypatch):
    model = optimize_model(tiny())
    cls = transformers.LlamaForCausalLM if stock_class else type(model)
    forward = cls.forward

    @functools.wraps(forward)
    def favouring_seven(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.logits[..., 7] += 100
        return output

    monkeypatch.setattr(cls, "forward", favouring_seven)
    assert greedy(model, ids_of(1, 3), 5)[0, 3:].tolist() == [7] * 5


def test_a_processor_may_change_the_model_between_steps():
    def steered(model):
        def steer(ids, scores):
            if ids.shape[1] == 7:
                model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: -out)
            return scores

        return greedy(model, ids_of(1, 3), logits_processor=[steer])

    ours, stock = pair(tiny())
    with pytest.warns(SlowPathWarning, match="hook"):
        assert torch.equal(steered(ours), steered(stock))


@pytest.mark.filterwarnings("ignore::xpu_llm.SlowPathWarning")
@pytest.mark.parametrize("name", ["no_cache", "stock_cache", "hidden_states", "own_inputs"])
def test_anything_else_goes_to_the_stock_loop(name, both_loops):
    model = optimize_model(tiny())
    if name == "own_inputs":
        prepare = model.prepare_inputs_for_generation
        model.prepare_inputs_for_generation = lambda *args, **kwargs: prepare(*args, **kwargs)

    def generate():
        options = {
            "no_cache": {"use_cache": False},
            "stock_cache": {CACHE: type("OwnCache", (transformers.DynamicCache,), {})()},
            "hidden_states": {"output_hidden_states": True},
        }
        return greedy(model, ids_of(1, 3), 4, **options.get(name, {}))

    assert torch.equal(*both_loops(generate, is_ours=False))


@given(
    k=st.integers(1, 80),
    p=st.floats(0.1, 0.99),
    allowed=st.sampled_from([3, 1000]),
)
def test_the_op_draws_what_the_stock_processors_weigh(k, p, allowed):
    torch.manual_seed(k)
    stock = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(k),
            transformers.TopPLogitsWarper(p),
            transformers.MinPLogitsWarper(0.01),
        ]
    )
    logits = torch.randn(3, 1000)
    logits[:, allowed:] = -torch.inf

    def draws(processors, logits):
        torch.manual_seed(0)
        split = Processors(processors, samples=True, backend="cpu")
        sampler = split.sampler_for(IDS, logits, torch.float32)
        sampler.draw(logits.clone())
        assert not split.in_python
        return sampler.read()

    assert draws(stock, logits) == draws([], stock(IDS, logits))


def test_sampled_tokens_have_the_stock_distribution(both_loops):
    model, ids, draws = optimize_model(tiny()), ids_of(1, 3), 4000
    options = {"do_sample": True, "top_k": 12, "top_p": 0.9, "repetition_penalty": 1.2}
    options |= {"max_new_tokens": 1, "attention_mask": torch.ones_like(ids)}
    tokens = both_loops(lambda: model.generate(ids, num_return_sequences=draws, **options))[0]
    stock = model.generate(ids, return_dict_in_generate=True, output_scores=True, **options)
    expected = stock.scores[0][0].softmax(-1) * draws
    counts = tokens[:, -1].bincount(minlength=len(expected))
    assert ((counts - expected).abs() <= 4 * expected.sqrt()).all()


@pytest.mark.filterwarnings("ignore::xpu_llm.SlowPathWarning")
@pytest.mark.parametrize("top_k", [0, 20])
@pytest.mark.parametrize("flag", ["output_scores", "output_logits", "output_hidden_states"])
def test_a_seed_gives_one_text_whatever_else_is_returned(flag, top_k):
    model = optimize_model(tiny(), None)

    def text(**options):
        torch.manual_seed(1)
        options |= {"do_sample": True, "top_k": top_k, "return_dict_in_generate": True}
        return model.generate(IDS, attention_mask=MASK, max_new_tokens=12, **options).sequences

    assert torch.equal(text(), text(**{flag: True}))


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mistral"])
@pytest.mark.parametrize("kv_cache", ["normal", "int8"])
def test_the_step_is_encoded_again_only_when_the_cache_grows(
    family, kv_cache, both_loops, monkeypatch
):
    window = {"sliding_window": 9} if family in ("gemma2", "mistral") else {}
    model, encoded = optimize_model(tiny(family, **window), kv_cache=kv_cache), []
    step = Encoder.step
    monkeypatch.setattr(Encoder, "step", lambda *args: encoded.append(args[-1]) or step(*args))

    def generate():
        encoded.clear()
        return greedy(model, IDS, 300, attention_mask=MASK, streamer=Recorder()), sum(encoded)

    ours, stock = both_loops(generate)
    assert torch.equal(ours[0], stock[0]) and ours[1] < 20 < 300 <= stock[1]


@pytest.mark.parametrize("samples", [False, True])
def test_nan_gives_no_token(samples):
    model = optimize_model(tiny())
    model.model.norm.weight[0] = torch.nan
    with pytest.raises(RuntimeError, match="NaN"):
        model.generate(ids_of(1, 3), max_new_tokens=2, do_sample=samples)


def test_a_cache_whose_rows_were_reordered(runs):
    def generate(model):
        ids = ids_of(2, 90)
        cache = cache_of(model(ids[:, :-3]))
        cache.reorder_cache(torch.tensor([1, 0]))
        return greedy(model, ids.flip(0), 50, **{CACHE: cache})

    assert torch.equal(*map(generate, pair(tiny()))) and len(runs.fused) > 50


@pytest.mark.filterwarnings("ignore::xpu_llm.SlowPathWarning")
@pytest.mark.parametrize("name", ["", "lm_head"])
def test_logits_that_a_hook_keeps_stay_as_they_were(name):
    model, kept = optimize_model(tiny()), []

    def keep(module, args, output):
        logits = getattr(output, "logits", output)
        kept.append((logits, logits.clone()))

    model.get_submodule(name).register_forward_hook(keep)
    greedy(model, IDS, 4, attention_mask=MASK)
    assert len(kept) == 4 and all(torch.equal(*each) for each in kept)


def test_a_criterion_may_replace_the_last_token(both_loops):
    def replace(ids, scores, **kwargs):
        ids[:, -1] = ids[:, -1] // 2
        return ids[:, -1] < 0

    model = optimize_model(tiny())
    assert torch.equal(*both_loops(lambda: greedy(model, IDS, stopping_criteria=[replace])))


def negate(weight):
    weight.data = -weight


def cut(mlp):
    for linear in mlp.gate_proj, mlp.up_proj:
        linear.weight.data = linear.weight.data[:8]
    mlp.down_proj.weight.data = mlp.down_proj.weight.data[:, :8].clone()


def negated_logits(module, args, output):
    output.logits.neg_()


CHANGES = {
    "hook": lambda model, layer: layer.mlp.register_forward_hook(lambda module, args, out: -out),
    "outer_hook": lambda model, layer: model.register_forward_hook(negated_logits),
    "weight": lambda model, layer: negate(layer.mlp.down_proj.weight),
    "cut": lambda model, layer: cut(layer.mlp),
    "transposed": lambda model, layer: setattr(
        w := layer.self_attn.o_proj.weight, "data", w.data.T
    ),
    "head": lambda model, layer: negate(model.lm_head.weight),
    "attribute": lambda model, layer: setattr(layer.self_attn, "scaling", -3.0),
    "module": lambda model, layer: setattr(layer.mlp, "act_fn", torch.nn.Sigmoid()),
}


@pytest.mark.filterwarnings("ignore::xpu_llm.SlowPathWarning")
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("low_bit", [None, "fp16"])
def test_a_streamer_may_change_the_model_between_steps(change, low_bit):
    def steered(model):
        class Steering(Recorder):
            def put(self, tokens):
                super().put(tokens)
                if len(self.seen) == 5:
                    change(model, model.model.layers[0])

        return greedy(model, IDS, attention_mask=MASK, streamer=Steering())

    ours, stock = pair(tiny(), low_bit)
    plain = greedy(stock, IDS, attention_mask=MASK)
    assert torch.equal(expected := steered(stock), steered(ours))
    assert not torch.equal(expected, plain)


@pytest.mark.parametrize("keeps_cache", [False, True])
def test_the_callers_code_keeps_the_static_step(keeps_cache, monkeypatch):
    model, recorder, compared = optimize_model(tiny()), Recorder(), []
    plugins = {"logits_processor": [recorder.process], "streamer": recorder}
    unchanged = Guards.unchanged
    monkeypatch.setattr(Guards, "unchanged", lambda self: compared.append(1) or unchanged(self))
    greedy(model, IDS, 40, attention_mask=MASK, return_dict_in_generate=keeps_cache, **plugins)
    assert len(recorder.seen) > 80 and 0 < len(compared) < 12


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_criterion_may_reorder_the_cache(family):
    def generate(model):
        ids = ids_of(2, 70) % 80
        cache = cache_of(model(ids[:, :-1]))

        def swap(ids, scores, **kwargs):
            if ids.shape[1] == 73:
                cache.reorder_cache(torch.tensor([1, 0]))
            return ids[:, -1] < 0

        return greedy(model, ids, 9, stopping_criteria=[swap], pad_token_id=0, **{CACHE: cache})

    assert torch.equal(*map(generate, pair(tiny_model(family))))


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_criterion_may_change_a_warper(use_cache):
    model, warper = optimize_model(tiny()), transformers.TemperatureLogitsWarper(100.0)

    def cool(ids, scores, **kwargs):
        warper.temperature = 1e-7
        return ids[:, -1] < 0

    options = {"logits_processor": [warper], "stopping_criteria": [cool], "use_cache": use_cache}
    ids = model.generate(ids_of(1, 3), max_new_tokens=9, do_sample=True, **options)
    assert torch.equal(ids, greedy(model, ids[:, :4], 8))


def test_a_penalty_that_starts_after_the_prompt(both_loops):
    model = optimize_model(tiny())
    penalty = transformers.RepetitionPenaltyLogitsProcessor(0.2, prompt_ignore_length=12)
    assert torch.equal(*both_loops(lambda: greedy(model, IDS, logits_processor=[penalty])))


def test_a_module_may_change_its_class_between_calls():
    def changed(model):
        greedy(model, IDS, 2)
        mlp = model.model.layers[0].mlp

        class Negated(type(mlp)):
            def forward(self, x):
                return -super().forward(x)

        mlp.__class__ = Negated
        return greedy(model, IDS)

    ours, stock = pair(tiny())
    with pytest.warns(SlowPathWarning, match="custom"):
        assert torch.equal(changed(ours), changed(stock))
