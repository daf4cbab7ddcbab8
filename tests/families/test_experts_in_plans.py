"""Mixtures of experts on the fused tier."""

import pytest
import torch
from transformers.models.qwen3_moe import modeling_qwen3_moe

from census import tiny_model
from support import EXACT, ROUNDED, error, pair
from xpu_llm import SlowPathWarning, explain, optimize_model
from xpu_llm.quant import CHOICES

IDS = torch.randint(8, 80, (1, 90), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("format", CHOICES)
@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_every_format_in_one_native_call(family, format, runs):
    model = tiny_model(family, num_hidden_layers=2, hidden_size=72, intermediate_size=40)
    ours, stock = pair(model, format)
    runs.clear()
    actual, expected = ours(IDS).logits, stock(IDS).logits
    assert runs.fused == ["cpu"] and len(runs) == 1
    assert (actual - expected).abs().amax(-1).median() < ROUNDED * expected.abs().max()


@pytest.mark.parametrize("tokens", [1, 90])
def test_experts_that_no_token_chose_are_not_read(tokens, backend, runs):
    model = tiny_model("gpt_oss")
    for layer in model.model.layers:
        layer.mlp.router.bias[3] = -1e4
    optimize_model(model, backend=backend)
    expected = model(IDS[:, :tokens]).logits
    for layer in model.model.layers:
        for stack in (layer.mlp.experts.gate_up_proj, layer.mlp.experts.down_proj):
            stack.packed[3] = 255
    runs.clear()
    assert torch.equal(model(IDS[:, :tokens]).logits, expected)
    assert set(runs.fused) == {backend}


def test_router_logits_come_from_the_eager_path():
    ours, stock = pair(tiny_model("mixtral"))
    with pytest.warns(SlowPathWarning, match="output_router_logits"):
        actual = ours(IDS, output_router_logits=True).router_logits
    expected = stock(IDS, output_router_logits=True).router_logits
    assert error(torch.cat(actual), torch.cat(expected)) < EXACT


def test_close_choices_do_not_fail_the_self_check():
    model = tiny_model("qwen3_moe", num_experts=64, num_experts_per_tok=8, norm_topk_prob=True)
    assert explain(optimize_model(model.bfloat16())).fused


@pytest.mark.parametrize(
    "change",
    [
        lambda weights, chosen: (weights * 1.1, chosen),
        lambda weights, chosen: (weights, (chosen + 1) % 8),
    ],
    ids=["other_weights", "other_experts"],
)
def test_the_self_check_notices_a_new_routing_rule(change, monkeypatch, runs):
    router = modeling_qwen3_moe.Qwen3MoeTopKRouter
    forward = router.forward

    def changed(self, states):
        logits, *routes = forward(self, states)
        return logits, *change(*routes)

    monkeypatch.setattr(router, "forward", changed)
    with pytest.warns(SlowPathWarning, match="choice of experts"):
        ours, stock = pair(tiny_model("qwen3_moe"))
    runs.clear()
    assert error(ours(IDS).logits, stock(IDS).logits) < EXACT and not runs.fused
