"""Calls that the fused tier cannot serve exactly go to the eager path, and say so."""

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama

from census import tiny_model
from support import CACHE, EXACT, ROUNDED, error, ids_of, pair, randomized, tiny
from xpu_llm import SlowPathWarning, explain, optimize_model
from xpu_llm.kv import CACHES

IDS = ids_of(2, 7)


def falls_back(reason):
    return pytest.warns(SlowPathWarning, match=reason)


@pytest.mark.parametrize("kv_cache", ["normal", "fp8"])
def test_output_attentions_gives_real_weights(kv_cache, runs):
    ours, stock = pair(tiny(), kv_cache=kv_cache)
    stock.set_attn_implementation("eager")
    with falls_back("output_attentions"):
        actual = ours(IDS, output_attentions=True).attentions
    expected = stock(IDS, output_attentions=True, **{CACHE: CACHES[kv_cache]()}).attentions
    assert error(torch.stack(actual), torch.stack(expected)) < EXACT
    runs.clear()
    ours(IDS)
    assert set(runs.fused) == {"cpu"}


def test_chosen_hidden_states_and_one_warning(backend, runs):
    ours, stock = pair(tiny(), backend=backend)
    with falls_back("output_hidden_states"):
        ours(IDS, output_hidden_states=[1])
    runs.clear()
    actual, expected = (each(IDS, output_hidden_states=[1]) for each in (ours, stock))
    torch.testing.assert_close(actual.hidden_states, expected.hidden_states, atol=1e-4, rtol=1e-4)
    assert not runs.fused and runs.backends == {backend}
    assert any("output_hidden_states" in note for note in explain(ours).notes)


def test_training_mode_keeps_its_dropout():
    ours, stock = pair(tiny("starcoder2", attention_dropout=0.3, residual_dropout=0.3))

    def seeded(model):
        torch.manual_seed(5)
        return model.train()(IDS).logits

    with falls_back("training mode"):
        actual = seeded(ours)
    assert error(actual, seeded(stock)) < EXACT
    assert error(actual, ours.eval()(IDS).logits) > 0.1


@pytest.mark.grad
@pytest.mark.parametrize("low_bit", [None, "sym_int4"])
def test_gradients_flow(low_bit):
    ours, stock = pair(tiny(), low_bit)
    with falls_back("gradients"):
        ours(IDS, labels=IDS).loss.backward()
    stock(IDS, labels=IDS).loss.backward()
    actual, expected = (each.model.layers[0].input_layernorm.weight.grad for each in (ours, stock))
    assert error(actual, expected) < (ROUNDED if low_bit else EXACT)


@pytest.mark.parametrize(
    "name", ["model", "model.layers.1", "model.layers.0.mlp.up_proj", "lm_head"]
)
@pytest.mark.filterwarnings("ignore::xpu_llm.SlowPathWarning")
def test_hooks_take_effect_until_removed(name, runs):
    ours, stock = pair(tiny())
    plain = ours(IDS).logits

    def double(module, args, output):
        if isinstance(output, dict):
            output.last_hidden_state = 2 * output.last_hidden_state
            return output
        return 2 * output

    hooks = [each.get_submodule(name).register_forward_hook(double) for each in (ours, stock)]
    assert error(ours(IDS).logits, stock(IDS).logits) < EXACT
    hooks[0].remove()
    runs.clear()
    assert torch.equal(ours(IDS).logits, plain) and runs.fused == ["cpu"]


def _replace_forward(model):
    model.model.layers[0].mlp.forward = torch.sin


def _wrap_linear(model):
    mlp = model.model.layers[0].mlp
    mlp.down_proj = nn.Sequential(mlp.down_proj, nn.Tanh()).eval()


def _unknown_activation(model):
    model.model.layers[1].mlp.act_fn = nn.Softsign().eval()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (_replace_forward, "replaced"),
        (_wrap_linear, "Sequential"),
        (_unknown_activation, "Softsign"),
    ],
)
def test_changes_that_the_plan_cannot_follow(change, reason):
    ours, stock = pair(tiny())
    change(ours), change(stock)
    with falls_back(reason):
        assert error(ours(IDS).logits, stock(IDS).logits) < EXACT
    assert not explain(ours).fused


CHANGES = {
    "in_place": lambda model: model.model.norm.weight.mul_(2),
    "new_data": lambda model: setattr(model.model.norm.weight, "data", torch.ones(96)),
    "new_parameter": lambda model: setattr(
        model.model.norm, "weight", nn.Parameter(torch.ones(96))
    ),
    "new_bias": lambda model: setattr(model.lm_head, "bias", nn.Parameter(torch.arange(203.0))),
    "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "frequencies": lambda model: model.model.rotary_emb.inv_freq.mul_(3),
    "state_dict": lambda model: model.load_state_dict(
        {name: tensor * 1.5 for name, tensor in model.state_dict().items()}, assign=True
    ),
    "swapped_mlp": lambda model: setattr(model.model.layers[0], "mlp", model.model.layers[1].mlp),
    "new_head": lambda model: model.set_output_embeddings(nn.Linear(96, 11).eval()),
    "more_tokens": lambda model: model.resize_token_embeddings(240, mean_resizing=False),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changes_that_the_plan_follows(change, runs):
    ours, stock = pair(tiny())
    ours(IDS)
    for model in (ours, stock):
        torch.manual_seed(1)
        change(model)
    ours(IDS)
    runs.clear()
    assert error(ours(IDS).logits, stock(IDS).logits) < EXACT
    assert runs.fused == ["cpu"]


def _foreign_calls(config):
    biased = torch.full((7, 7), -torch.inf).triu(1) + torch.arange(7.0)
    packed = torch.tensor([[0, 1, 2, 0, 1, 2, 3]] * 2)
    return {
        "OwnCache": {CACHE: type("OwnCache", (transformers.DynamicCache,), {})()},
        "StaticCache": {CACHE: transformers.StaticCache(config, 16)},
        "attention_mask": {"attention_mask": biased.expand(2, 1, 7, 7)},
        "packs": {"position_ids": packed, "use_cache": False},
        "is_causal": {"is_causal": False},
    }


@pytest.mark.parametrize("reason", _foreign_calls(tiny().config))
def test_arguments_that_the_plan_cannot_serve(reason, backend):
    ours, stock = pair(tiny(), backend=backend)
    with falls_back(reason):
        actual = ours(IDS, **_foreign_calls(ours.config)[reason]).logits
    assert error(actual, stock(IDS, **_foreign_calls(stock.config)[reason]).logits) < EXACT


def _scaled(original, gain):
    return lambda *args, **kwargs: original(*args, **kwargs) * gain


@pytest.mark.parametrize(
    ("owner", "name", "gain", "low_bit"),
    [
        (modeling_llama.LlamaMLP, "forward", 1.02, None),
        (modeling_llama.LlamaMLP, "forward", 1.2, "sym_int4"),
        (modeling_llama.LlamaRMSNorm, "forward", 1.1, "sym_int4"),
        (modeling_llama, "rotate_half", -1, "sym_int4"),
    ],
)
def test_the_self_check_notices_a_changed_transformers(
    owner, name, gain, low_bit, monkeypatch, runs
):
    monkeypatch.setattr(owner, name, _scaled(getattr(owner, name), gain))
    with falls_back("self-check") as warnings:
        ours, stock = pair(tiny(), low_bit)
    runs.clear()
    assert error(ours(IDS).logits, stock(IDS).logits) < (ROUNDED if low_bit else EXACT)
    assert len(warnings) == 1 and not runs.fused and not explain(ours).fused


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_an_attention_function_of_ones_own_is_used(family, monkeypatch):
    def recent(module, query, key, value, mask, **options):
        seen = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril().triu(-4)
        return sdpa_attention_forward(module, query, key, value, seen[None, None], **options)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "recent", recent)
    with falls_back("attn_implementation"):
        ours, stock = pair(tiny_model(family, attn_implementation="recent"))
    assert error(ours(IDS % 80).logits, stock(IDS % 80).logits) < EXACT


def test_falcon_keeps_its_own_alibi():
    with falls_back("ALiBi"):
        assert not explain(optimize_model(tiny_model("falcon", alibi=True))).fused_layers


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_subclass_may_make_a_soft_mask():
    class Soft(transformers.LlamaModel):
        def forward(self, input_ids, **options):
            count = input_ids.shape[1]
            mask = torch.full((count, count), -torch.inf).triu(1) - (torch.arange(count) > 3) / 2
            return super().forward(input_ids, **options | {"attention_mask": mask[None, None]})

    with falls_back("custom|attention_mask"):
        ours, stock = pair(randomized(Soft(tiny().config)))
        assert error(ours(IDS)[0], stock(IDS)[0]) < EXACT


def test_remote_code_that_shares_a_familys_name_keeps_its_own_cache():
    class Remote(transformers.PreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.h = nn.ModuleList([nn.Linear(4, 4)])

        def forward(self, input_ids, past_key_values=None, use_cache=None):
            return past_key_values

    model = optimize_model(Remote(transformers.FalconConfig()).eval())
    assert model(IDS, use_cache=True) is None


def test_a_subclass_of_a_layer_is_not_trusted():
    class Custom(modeling_llama.LlamaMLP):
        pass

    model = tiny()
    model.model.layers[0].mlp.__class__ = Custom
    with falls_back("custom"):
        assert not explain(optimize_model(model)).fused


@pytest.mark.parametrize("name", ["model.layers.1.mlp", "lm_head"])
@pytest.mark.filterwarnings("ignore::xpu_llm.SlowPathWarning")
def test_a_hook_never_sees_the_self_check(name, runs):
    model, seen = tiny(), []
    hook = model.get_submodule(name).register_forward_hook(lambda *call: seen.append(call[2].shape))
    optimize_model(model).half()(ids_of(2, 3))
    assert [shape[:2] for shape in seen] == [(2, 3)]
    hook.remove()
    model(ids_of(2, 3))
    runs.clear()
    model(ids_of(2, 3))
    assert len(runs) == len(runs.fused) == 1
