"""A type without a family is fused as far as its modules are seen to compute known things."""

import copy
import pickle

import pytest
import torch
from transformers.models.llama import modeling_llama
from transformers.models.qwen3_moe import modeling_qwen3_moe

from census import tiny_model
from support import EXACT, ROUNDED, error, greedy, in_steps, pair
from xpu_llm import explain
from xpu_llm.families import CallSpec, registry
from xpu_llm.families.spec import bodies_of

IDS = torch.randint(8, 80, (2, 27), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(27) >= torch.tensor([[5], [0]])).long()
KNOWN = ["qwen3", "gemma3_text", "qwen3_moe", "cohere2", "olmo2", "gpt_neox", "glm4_moe"]
KNOWN += ["deepseek_v2", "kimi_linear", "qwen3_5_text", "nemotron_h", "lfm2", "granitemoehybrid"]


@pytest.fixture(autouse=True)
def no_families(monkeypatch):
    monkeypatch.setattr(registry, "FAMILIES", {})


def calls_in(model):
    layers = model.base_model.fusion.current(model.base_model, model).whole.runner.layers
    return sum(len(bodies_of(layer, CallSpec)) for layer in layers)


def errors_of(ours, stock):
    actual, expected = (
        in_steps(each, IDS, [21, 1, 1, 4], MASK)[MASK.bool()] for each in (ours, stock)
    )
    return (actual - expected).abs().amax(1) / expected.abs().max()


@pytest.mark.parametrize("family", KNOWN)
def test_known_blocks_take_one_call(family, runs):
    ours, stock = pair(tiny_model(family, attn_implementation="eager"))
    assert explain(ours).fused and errors_of(ours, stock).max() < EXACT and not calls_in(ours)
    runs.clear()
    assert torch.equal(*(greedy(each, IDS, 4, eos_token_id=None) for each in (ours, stock)))
    assert runs.fused == ["cpu"] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "qwen3_moe", "glm4_moe"])
def test_low_bit_models_are_recognized_too(family, dtype):
    ours, stock = pair(tiny_model(family, attn_implementation="eager").to(dtype), "sym_int4")
    assert explain(ours).fused and not calls_in(ours)
    assert errors_of(ours, stock.float()).median() < ROUNDED


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_stays_fused(clone, backend, runs):
    ours, stock = pair(tiny_model("qwen3_moe"), backend=backend)
    runs.clear()
    assert errors_of(clone(ours), stock).max() < EXACT and set(runs.fused) == {backend}


def test_an_mlp_that_clamps_large_values_is_called(monkeypatch):
    forward = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(
        modeling_llama.LlamaMLP, "forward", lambda self, x: forward(self, x).clamp(-30, 30)
    )
    ours, stock = pair(tiny_model("llama"))
    assert calls_in(ours) == 4 and errors_of(ours, stock).max() < EXACT


def test_a_router_that_differs_for_some_tokens_is_called(monkeypatch):
    router = modeling_qwen3_moe.Qwen3MoeTopKRouter
    forward = router.forward

    def without_the_first_expert(self, states):
        logits, weights, chosen = forward(self, states)
        return logits, weights, chosen.where(chosen > 0, 1)

    monkeypatch.setattr(router, "forward", without_the_first_expert)
    ours, stock = pair(tiny_model("qwen3_moe"))
    assert calls_in(ours) == 4 and errors_of(ours, stock).max() < EXACT


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("deepseek_v32", {"index_topk": 100}, "DeepseekV32Attention"),
        ("gemma4_unified_text", {}, "layer_scalar"),
        ("llama", {"sliding_window": 9}, "past a window"),
        (
            "ministral3",
            {
                "rope_parameters": {
                    "rope_type": "default",
                    "rope_theta": 1e4,
                    "llama_4_scaling_beta": 0.5,
                    "original_max_position_embeddings": 100,
                }
            },
            "far into a text",
        ),
        ("gpt2", {}, "not an embedding, layers and a norm"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_shows_only_in_a_long_text_is_not_fused(family, config, reason, runs):
    ours, stock = pair(tiny_model(family, **config))
    runs.clear()
    assert error(ours(IDS).logits, stock(IDS).logits) < EXACT and not runs.fused
    assert any(reason in note for note in explain(ours).notes)
