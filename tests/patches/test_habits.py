"""What people do to a model between calls and pass to it, against the same on a stock one."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

from support import CACHE, EXACT, cache_of, error, greedy, ids_of, in_steps, pair, tiny
from xpu_llm import explain

pytestmark = pytest.mark.filterwarnings("ignore::xpu_llm.SlowPathWarning")
IDS = ids_of(2, 7) % 100 + 1
STATES = torch.ones(1, 3, 96).cumsum(2).sin()
# Packed, and exact.
FORMATS = [None, "fp16"]


def assign(model, name, value):
    path, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(path), attribute, value)


def with_data(model, name, change):
    parameter = model.get_parameter(name)
    parameter.data = change(parameter.data)


def add_layer(model):
    layer = copy.deepcopy(model.model.layers[1])
    layer.self_attn.layer_idx, model.config.num_hidden_layers = 2, 3
    model.model.layers.append(layer)


def narrow_mlp(model):
    for name in ("gate_proj", "up_proj"):
        with_data(model, f"model.layers.0.mlp.{name}.weight", lambda data: data[:64])
    with_data(model, "model.layers.0.mlp.down_proj.weight", lambda data: data[:, :64])


def double_as_a_vector(model):
    doubled = 2 * nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(doubled, model.parameters())


def other_rope():
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e3}
    return tiny(rope_parameters=rope).model.rotary_emb


CHANGES = {
    "a layer less": lambda m: m.model.layers.pop(1),
    "a layer more": add_layer,
    "reversed layers": lambda m: assign(m, "model.layers", m.model.layers[::-1].eval()),
    "fewer layers in the config": lambda m: setattr(m.config, "num_hidden_layers", 1),
    "another model type": lambda m: setattr(m.config, "model_type", "other"),
    "no norm": lambda m: assign(m, "model.norm", nn.Identity().eval()),
    "no head": lambda m: assign(m, "lm_head", nn.Identity().eval()),
    "epsilon": lambda m: assign(m, "model.norm.variance_epsilon", 1.0),
    "another rope": lambda m: assign(m, "model.rotary_emb", other_rope()),
    "rope scale": lambda m: assign(m, "model.rotary_emb.attention_scaling", 2.0),
    "not causal": lambda m: assign(m, "model.layers.0.self_attn.is_causal", False),
    "eager attention": lambda m: m.set_attn_implementation("eager"),
    "tied afterwards": lambda m: assign(m, "lm_head.weight", m.model.embed_tokens.weight),
    "pruned": lambda m: prune.l1_unstructured(m.model.layers[0].mlp.up_proj, "weight", 0.5),
    "weight norm": lambda m: parametrizations.weight_norm(m.model.layers[0].mlp.up_proj),
    "an ablated head": lambda m: m.model.layers[0].self_attn.o_proj.weight[:, :16].zero_(),
    "an edited embedding": lambda m: m.model.embed_tokens.weight.data[IDS[0, 0]].fill_(0.5),
    "a cut vocabulary": lambda m: with_data(m, "lm_head.weight", lambda data: data[:150]),
    "a cut MLP": narrow_mlp,
    "transposed": lambda m: with_data(m, "model.layers.0.self_attn.q_proj.weight", torch.t),
    "as a vector": double_as_a_vector,
    "float64": lambda m: m.double(),
}


def agree(use, low_bit):
    models = pair(tiny(), low_bit)
    for model in models:
        model(IDS)
    assert explain(models[0]).fused
    actual, expected = map(use, models)
    assert actual.dtype == expected.dtype and error(actual, expected) < EXACT


@pytest.mark.parametrize("low_bit", FORMATS)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_calls(change, low_bit):
    def use(model):
        change(model)
        return in_steps(model, IDS, [5, 1, 1])

    agree(use, low_bit)


ARGUMENTS = {
    "a mask of fractions": {"attention_mask": (torch.arange(7) != 3).expand(2, 7) / 2},
    "a mask of segments": {"attention_mask": torch.tensor([[1, 1, 1, 2, 2, 2, 2]] * 2)},
    "right padding": {"attention_mask": (torch.arange(7) < 5).expand(2, 7)},
    "chosen logits": {"logits_to_keep": torch.tensor([1, 3])},
    "negative positions": {"position_ids": torch.arange(-3, 4)[None]},
    "fractional positions": {"position_ids": torch.arange(7)[None] / 2},
    "token types": {"token_type_ids": IDS * 0},
    "cache positions": {"cache_position": torch.arange(7)},
    "int32 ids": {"input_ids": IDS.int()},
    "strided ids": {"input_ids": IDS.T},
}


@pytest.mark.parametrize("arguments", ARGUMENTS.values(), ids=ARGUMENTS)
def test_an_argument(arguments):
    agree(lambda model: model(**{"input_ids": IDS} | arguments).logits, None)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


def of_states(model):
    return lambda states: model(inputs_embeds=states, use_cache=False).logits


def a_cache_without_use_cache(model):
    cache = cache_of(model(IDS))
    return model(IDS[:, :2], use_cache=False, **{CACHE: cache}).logits * cache.get_seq_length()


def pickled(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)(IDS).logits


def saliency(model):
    with torch.enable_grad():
        states = STATES.clone().requires_grad_()
        return torch.autograd.grad(of_states(model)(states).sum(), states)[0]


def forward_mode(model):
    model.set_attn_implementation("eager")
    with forward_ad.dual_level():
        logits = of_states(model)(forward_ad.make_dual(STATES, STATES.flip(2)))
        return forward_ad.unpack_dual(logits).tangent


def counted_flops(model):
    with FlopCounterMode(display=False) as counter:
        model(IDS)
    return torch.tensor(counter.get_total_flops())


def with_another_default_device(model):
    with torch.device("meta"):
        return model(IDS).logits


def functional_call(model):
    replaced = {"model.norm.weight": torch.full((96,), 2.0)}
    return torch.func.functional_call(model, replaced, (IDS,)).logits + model(IDS).logits


def vmap(model):
    return torch.vmap(of_states(model))(torch.stack([STATES, -STATES]))


def traced(model):
    return torch.jit.trace(Logits(model), IDS, check_trace=False)(IDS.flip(1))


def exported(model):
    return torch.export.export(Logits(model), (IDS,)).module()(IDS.flip(1))


def guided(model):
    return greedy(model, IDS[:1], 4, guidance_scale=2.0)


def prefilled_in_chunks(model):
    return greedy(model, IDS, 4, prefill_chunk_size=3)


USES = [a_cache_without_use_cache, pickled, saliency, forward_mode, counted_flops]
USES += [with_another_default_device, functional_call, vmap, traced, exported, guided]
USES += [prefilled_in_chunks]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("low_bit", FORMATS)
@pytest.mark.parametrize("use", USES)
def test_a_use(use, low_bit):
    agree(use, low_bit)
