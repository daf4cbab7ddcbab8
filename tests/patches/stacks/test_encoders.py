"""Encoders and vision towers, whose layers run in one native call inside their own forward."""

import copy
import gc
import pickle
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn
from transformers import AutoModel, AutoModelForSequenceClassification

from census import tiny_model
from support import EXACT, ROUNDED, error, needs_sycl, pair
from support.simulated_xpu import SimulatedXpu, needs_simulation
from xpu_llm import SlowPathWarning, explain, optimize_model
from xpu_llm.backends.cpu import CpuPlan
from xpu_llm.families.stacks import LAYERS

_PICTURES = {"image_size": 16, "patch_size": 4}
_BERTS = "bert", "roberta", "xlm-roberta", "camembert", "electra", "ernie", "data2vec-text"
TEXT = {
    **{name: {"is_decoder": False} for name in [*_BERTS, "roc_bert"]},
    "distilbert": {"dim": 64, "hidden_dim": 96},
    "clip_text_model": {},
}
VISION = [
    *("clip_vision_model", "siglip_vision_model", "idefics3_vision", "smolvlm_vision"),
    *("vit", "deit", "ijepa", "vit_msn", "dinov2", "dinov2_with_registers"),
]


def encoder(model_type="bert", auto=AutoModel, **options):
    return tiny_model(model_type, auto=auto, **TEXT.get(model_type, {}) | options)


def text(*lengths):
    lengths = torch.tensor(lengths or (9, 3, 6))
    mask = (torch.arange(lengths.max()) < lengths[:, None]).long()
    ids = torch.randint(8, 80, mask.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": mask}


def warm_pair(model, runs, low_bit=None, **options):
    ours, stock = pair(model, low_bit, **options)
    assert explain(ours).fused, explain(ours)
    runs.clear()
    return ours, stock


@pytest.mark.parametrize("model_type", TEXT)
def test_text_encoders_match_stock_even_in_their_padding(model_type, runs):
    ours, stock = warm_pair(encoder(model_type), runs)
    for inputs in (text(), text(5)):
        assert error(ours(**inputs)[0], stock(**inputs)[0]) < EXACT
    assert runs.fused == ["cpu"] * 2 and explain(ours).fused_layers == 4


@pytest.mark.parametrize("model_type", VISION)
def test_vision_models_match_stock(model_type, runs):
    ours, stock = warm_pair(encoder(model_type, **_PICTURES), runs)
    pixels = torch.randn(2, 3, 16, 16)
    assert error(ours(pixels)[0], stock(pixels)[0]) < EXACT and runs.fused == ["cpu"]


@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
@pytest.mark.parametrize("low_bit", [None, "sym_int8"])
def test_on_each_backend(model_type, low_bit, backend, runs):
    ours, stock = warm_pair(encoder(model_type), runs, low_bit, backend=backend)
    # ModernBERT's window is shorter than this.
    inputs = text(20, 17)
    assert error(ours(**inputs)[0], stock(**inputs)[0]) < (ROUNDED if low_bit else EXACT)
    assert set(runs.fused) == {backend}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_models(dtype, runs):
    ours, stock = warm_pair(encoder().to(dtype), runs)
    states = ours(**text())[0]
    assert states.dtype == dtype and error(states, stock.float()(**text())[0]) < 0.02
    assert runs.fused == ["cpu"]


@pytest.mark.parametrize("model_type", ["bert", "clip_text_model"])
def test_the_additive_masks_of_eager_attention(model_type, runs):
    ours, stock = warm_pair(encoder(model_type, attn_implementation="eager"), runs)
    for inputs in (text(), text(5)):
        assert error(ours(**inputs)[0], stock(**inputs)[0]) < EXACT
    assert runs.fused == ["cpu"] * 2


def test_sequences_packed_by_their_positions(runs):
    ours, stock = warm_pair(encoder(), runs)
    call = {"input_ids": text(7)["input_ids"], "position_ids": torch.arange(7)[None] % 4}
    assert error(ours(**call)[0], stock(**call)[0]) < EXACT and runs.fused == ["cpu"]


@pytest.mark.parametrize(("wanted", "calls"), [(True, 4), ([-2], 2)], ids=str)
def test_hidden_states_are_filled(wanted, calls, runs):
    models = warm_pair(encoder(), runs)
    actual, expected = (m(**text(), output_hidden_states=wanted).hidden_states for m in models)
    for ours, stock in zip(actual, expected, strict=True):
        assert type(ours) is type(stock) and (ours is None or error(ours, stock) < EXACT)
    assert len(runs.fused) == calls


def test_a_loop_that_works_between_layers_or_skips_some(runs):
    class Loop(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, states, **_):
            states = self.layer[1](self.layer[0](states)) * 2
            side = self.layer[2](states)
            return transformers.modeling_outputs.BaseModelOutputWithPastAndCrossAttentions(
                torch.cat([self.layer[3](states), self.layer[0](side)])
            )

    model = encoder()
    model.encoder = Loop(model.encoder.layer).eval()
    ours, stock = warm_pair(model, runs)
    assert error(ours(**text(5))[0], stock(**text(5))[0]) < EXACT and len(runs.fused) == 4


def _qwen_tower(model_type):
    options = {"depth": 3, "patch_size": 4}
    options |= {"embed_dim": 64} if model_type == "qwen2_vl" else {}
    options |= {"window_size": 16, "fullatt_block_indexes": [2]} if "2_5" in model_type else {}
    options |= {"deepstack_visual_indexes": [0]} if "3_vl" in model_type else {}
    options |= {"num_position_embeddings": 16} if "qwen3" in model_type else {}
    return tiny_model(model_type, auto=AutoModel, vision_config=options).visual


@pytest.mark.parametrize(
    ("model_type", "backend"),
    [
        *((name, "cpu") for name in ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "glm4v"]),
        ("qwen2_5_vl", "torch"),
        pytest.param("qwen2_5_vl", "sycl", marks=needs_sycl),
    ],
)
def test_towers_that_pack_pictures_of_several_sizes(model_type, backend, runs):
    ours, stock = warm_pair(_qwen_tower(model_type), runs, backend=backend)
    grid = torch.tensor([[1, 2, 4], [1, 10, 8], [1, 2, 2]])
    patches = torch.randn(int(grid.prod(1).sum()), 96)
    actual, expected = (each(patches, grid) for each in (ours, stock))
    assert error(actual.pooler_output, expected.pooler_output) < EXACT
    for both in zip(*(x.get("deepstack_features", ()) for x in (actual, expected)), strict=True):
        assert error(*both) < EXACT
    assert set(runs.fused) == {backend}


def test_every_listed_class_exists():
    folder = transformers.models.__path__[0]
    sources = "".join(path.read_text("utf-8") for path in Path(folder).glob("*/modeling_*.py"))
    classes = set(re.findall(r"\nclass (\w+)\(", sources))
    assert {name.rpartition(".")[2] for name in LAYERS} <= classes


@pytest.fixture
def tokens_run(monkeypatch):
    counts, launch = [], CpuPlan._launch

    def spy(plan, address, count, step):
        counts.append(step.tokens)
        launch(plan, address, count, step)

    monkeypatch.setattr(CpuPlan, "_launch", spy)
    return counts


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta", "distilbert", "electra"])
def test_rerankers_skip_their_padding(model_type, runs, tokens_run):
    ours, stock = warm_pair(encoder(model_type, AutoModelForSequenceClassification), runs)
    inputs = text(70, 3, 6)
    inputs["attention_mask"][0, 4] = 0
    tokens_run.clear()
    assert error(ours(**inputs).logits, stock(**inputs).logits) < EXACT and tokens_run == [78]


@pytest.mark.parametrize("way", ["base model", "hidden states", "hook", "left padding"])
def test_padding_that_someone_sees_is_computed(way, runs):
    def seen(model):
        if way == "hook":
            model.bert.pooler.register_forward_pre_hook(lambda _, args: kept.append(args[0]))
            return model(**text()) and kept[-1]
        if way == "left padding":
            return model(**{name: each.flip(1) for name, each in text().items()}).logits
        if way == "base model":
            return model.bert(**text())[0]
        return model(**text(), output_hidden_states=True).hidden_states[-1]

    kept, models = [], warm_pair(encoder(auto=AutoModelForSequenceClassification), runs)
    assert error(*map(seen, models)) < EXACT and runs.fused


def test_lora_adapters_are_fused_and_can_be_switched_off(runs):
    config = peft.LoraConfig(target_modules=["query", "value", "dense"], init_lora_weights=False)
    ours, stock = warm_pair(encoder(), runs)
    plain = stock(**text())[0]
    ours, stock = (peft.get_peft_model(each, config).eval() for each in (ours, stock))
    ours.load_state_dict(stock.state_dict())
    expected = stock(**text())[0]
    assert explain(ours).fused and error(expected, plain) > 0.05
    runs.clear()
    assert error(ours(**text())[0], expected) < EXACT and runs.fused == ["cpu"]
    with ours.disable_adapter():
        assert error(ours(**text())[0], plain) < EXACT


def _replace_forward(model):
    model.encoder.layer[1].output.forward = lambda states, residual: 2 * residual


CHANGES = {
    "a weight": lambda m: m.encoder.layer[2].output.dense.weight.mul_(2),
    "a module": lambda m: setattr(m.encoder.layer[0].output, "LayerNorm", nn.LayerNorm(64).eval()),
    "an attribute": lambda m: setattr(m.encoder.layer[0].attention.self, "scaling", 1.0),
    "fewer layers": lambda m: setattr(m.encoder, "layer", m.encoder.layer[:2]),
    "one more layer": lambda m: m.encoder.layer.append(copy.deepcopy(m.encoder.layer[0])),
    "the dtype": lambda m: m.bfloat16().float(),
}
OBSTACLES = {
    "forward hook": lambda m: m.encoder.layer[1].output.register_forward_hook(lambda *a: a[2] * 2),
    "has been replaced": _replace_forward,
    "training mode": lambda m: m.encoder.layer[1].output.dense.train(),
    "no Tanh": lambda m: setattr(
        m.encoder.layer[0].intermediate, "intermediate_act_fn", nn.Tanh().eval()
    ),
    "self-check .* encoder.layer.2": lambda m: setattr(
        m.encoder.layer[2], "feed_forward_chunk", lambda states: states
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_plan_follows_a_change(change, runs):
    ours, stock = models = warm_pair(encoder(), runs)
    before = ours(**text())[0]
    for model in models:
        CHANGES[change](model)
    expected = stock(**text())[0]
    assert error(ours(**text())[0], expected) < EXACT < error(before, expected)
    assert explain(ours).fused


@pytest.mark.parametrize("reason", OBSTACLES)
def test_an_obstacle_in_the_model_is_named(reason, runs):
    ours, stock = models = warm_pair(encoder(), runs)
    for model in models:
        OBSTACLES[reason](model)
    found = explain(ours)
    assert not found.fused and not found.fused_layers and re.search(reason, str(found))
    runs.clear()
    with pytest.warns(SlowPathWarning, match=reason):
        assert error(ours(**text())[0], stock(**text())[0]) < EXACT
    assert not runs.fused


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ({"attention_mask": torch.randn(3, 1, 9, 9)}, "does more than hide keys"),
        ({"position_bias": torch.randn(3, 4, 9, 9)}, "argument position_bias"),
    ],
)
def test_an_obstacle_in_the_call_is_named(call, reason, runs):
    ours, stock = warm_pair(encoder(), runs)
    with pytest.warns(SlowPathWarning, match=reason):
        assert error(ours(**text() | call)[0], stock(**text() | call)[0]) < EXACT
    assert not runs.fused and explain(ours).fused and reason in str(explain(ours))


def test_attentions_that_the_config_asks_for():
    ours, stock = pair(encoder(attn_implementation="eager", output_attentions=True))
    with pytest.warns(SlowPathWarning, match="output_attentions is set"):
        actual = ours(**text()).attentions
    assert error(torch.stack(actual), torch.stack(stock(**text()).attentions)) < EXACT


@pytest.mark.grad
@pytest.mark.parametrize("trained", ["encoder.layer.1.output.dense", "embeddings.LayerNorm"])
def test_gradients_flow(trained):
    def gradient(model):
        weight = model.requires_grad_(False).get_submodule(trained).weight.requires_grad_()
        return torch.autograd.grad(model(**text()).pooler_output.sum(), weight)[0]

    ours, stock = pair(encoder())
    with pytest.warns(SlowPathWarning, match="gradients are on"):
        assert error(gradient(ours), gradient(stock)) < EXACT


@pytest.mark.grad
def test_gradient_checkpointing_still_runs_layers_again():
    model, calls = optimize_model(encoder(), None).train(), []
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    model.encoder.layer[0].intermediate.register_forward_hook(lambda *_: calls.append(None))
    with pytest.warns(SlowPathWarning, match="training mode"):
        model(**text()).pooler_output.sum().backward()
    assert len(calls) == 2


def test_offloaded_layers_go_to_the_eager_path():
    ours, stock = pair(encoder())
    accelerate.cpu_offload(ours.encoder.layer[1], "cpu")
    with pytest.warns(SlowPathWarning, match="encoder.layer.1.* are offloaded"):
        assert error(ours(**text())[0], stock(**text())[0]) < EXACT


def test_torch_compile_traces_the_eager_path():
    ours, stock = pair(encoder(auto=AutoModelForSequenceClassification, num_hidden_layers=1))
    with pytest.warns(SlowPathWarning, match="torch.compile"):
        logits = torch.compile(ours, backend="eager", fullgraph=True)(**text()).logits
    assert error(logits, stock(**text()).logits) < EXACT


def test_copies_run_by_themselves_and_the_model_is_freed_at_once(runs):
    model, _ = warm_pair(encoder(), runs, "sym_int8")
    expected = model(**text())[0]
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    layer = weakref.ref(model.encoder.layer[0])
    gc.disable()
    try:
        del model
        assert layer() is None
    finally:
        gc.enable()
    assert all(torch.equal(each(**text())[0], expected) for each in copies)


def test_threads_share_a_model(runs):
    model, _ = warm_pair(encoder(), runs)
    embed = torch.inference_mode()(lambda length: model(**text(length, 2))[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(embed, range(3, 19)))
    assert all(map(torch.equal, results, map(embed, range(3, 19)))) and len(runs.fused) == 32


def test_explain_names_the_layers_that_stay_eager():
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2}
    config = transformers.VisionTextDualEncoderConfig(
        vision_config=transformers.ViTConfig(**sizes, **_PICTURES).to_dict(),
        text_config=transformers.MegatronBertConfig(**sizes, vocab_size=32).to_dict(),
    )
    found = explain(optimize_model(AutoModel.from_config(config).eval(), None))
    assert not found.fused and found.fused_layers == 1 and "MegatronBertLayer" in str(found)


@needs_sycl
@needs_simulation
def test_on_a_simulated_xpu(monkeypatch, runs):
    SimulatedXpu(monkeypatch)
    ours, stock = pair(encoder(auto=AutoModelForSequenceClassification), backend="torch")
    logits = ours.to("xpu")(**{name: each.to("xpu") for name, each in text().items()}).logits
    assert error(logits.cpu(), stock(**text()).logits) < EXACT and runs.fused
