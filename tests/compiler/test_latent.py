"""MLA never expands its latent."""

import pytest
import torch

from census import tiny_model
from support import EXACT, ROUNDED, cache_of, error, in_steps, pair
from xpu_llm import optimize_model

IDS = torch.randint(8, 80, (1, 30), generator=torch.Generator().manual_seed(0))
DENSE = {"first_k_dense_replace": 4}


@pytest.mark.parametrize(("kv_cache", "size"), [("normal", 2), ("int8", 1)])
def test_the_cache_has_the_size_of_the_latent(kv_cache, size, runs):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_hidden_layers": 1}
    model = optimize_model(tiny_model("deepseek_v3", **sizes).bfloat16(), kv_cache=kv_cache)
    ids = IDS.repeat(1, 15)
    (layer,) = cache_of(model(ids)).layers
    for_a_token = sum(each[0, :, 0].nbytes for each in layer.pages.parts if each is not None)
    assert 1 <= for_a_token / (576 * size) < 1.02 and set(runs.fused) == {"cpu"}


@pytest.mark.parametrize("low_bit", ["sym_int4", "q6_k", "bf16"])
@pytest.mark.parametrize("key_dim", [16, 24], ids=["whole_tiles", "split_tiles"])
def test_packed_weights_are_absorbed(low_bit, key_dim, backend, runs):
    model = tiny_model("deepseek_v3", qk_nope_head_dim=key_dim, num_hidden_layers=2, **DENSE)
    ours, stock = pair(model, low_bit, backend=backend)
    is_exact = low_bit == "bf16" or runs.backends == {"torch"}
    assert error(in_steps(ours, IDS, [28, 1, 1]), stock(IDS).logits) < (
        EXACT if is_exact else ROUNDED
    )
    assert runs.fused


@pytest.mark.parametrize("low_bit", [None, "sym_int4"])
def test_an_edit_reaches_the_absorbed_weights(low_bit):
    ours, stock = pair(tiny_model("deepseek_v3", **DENSE), low_bit, backend="torch")
    before = ours(IDS).logits
    for model in (ours, stock):
        first, second = (each.self_attn.kv_b_proj for each in model.model.layers[:2])
        first.load_state_dict(second.state_dict())
    assert error(ours(IDS).logits, stock(IDS).logits) < EXACT < error(before, stock(IDS).logits)
