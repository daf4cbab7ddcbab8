"""Phi-3-small, against a float64 oracle."""

import math

import pytest
import torch

from support import EXACT, error, greedy, ids_of, left_padded, pair
from support.native_checks import Checks, float64_weights, in_steps, linear, load, turned
from support.native_models import LONGROPE, PHI3SMALL, publish, tiny_phi3small
from xpu_llm.models import Phi3SmallTokenizer, phi3small


def rope(config, position, length):
    """What `turned` needs for a token in a call that brings its row to `length` tokens."""
    dim, scaling = config.hidden_size // config.num_attention_heads, config.rope_scaling
    plain = [config.rope_embedding_base ** (-index / dim) for index in range(0, dim, 2)]
    if scaling is None:
        return position * config.rope_position_scale, plain
    short = scaling["original_max_position_embeddings"]
    usual = math.sqrt(1 + math.log(config.max_position_embeddings / short) / math.log(short))
    kind, scale = ("long", usual) if length > short else ("short", 1)
    frequencies = [a / b for a, b in zip(plain, scaling[f"{kind}_factor"], strict=True)]
    return position, frequencies, scaling.get(f"{kind}_mscale", scale)


def sees(config, layer, head, query, key):
    every, stride = config.dense_attention_every_n_layers, config.blocksparse_vert_stride
    if every and (layer + 1) % every == 0:
        return True
    q, k = query // config.blocksparse_block_size, key // config.blocksparse_block_size
    step = max(1, int(stride / config.num_attention_heads))
    shift = 0 if config.blocksparse_homo_head_pattern else head * step
    return q - k < config.blocksparse_num_local_blocks or (k + shift + 1) % stride == 0


def oracle(model, ids, prompt=None):
    config, weights = model.config, float64_weights(model)
    heads, count = config.num_attention_heads, len(ids)
    dim, group = config.hidden_size // heads, heads // config.num_key_value_heads
    scale = config.mup_attn_multiplier / dim if config.mup_use_scaling else dim**-0.5
    ropes = [rope(config, p, max(prompt or count, p + 1)) for p in range(count)]

    def norm(name, x):
        x = x - x.mean(-1, keepdim=True)
        x = x / (x.square().mean(-1, keepdim=True) + config.layer_norm_epsilon).sqrt()
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["model.embed_tokens.weight"][ids] * (config.mup_embedding_multiplier or 1)
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        normed = norm(f"{layer}.input_layernorm", x)
        merged = linear(weights, f"{layer}.self_attn.query_key_value", normed).split(dim, -1)
        attended = x.new_zeros(count, heads, dim)
        for h in range(heads):
            first = h // group * (group + 2)
            q, k, v = (merged[first + offset] for offset in (h % group, group, group + 1))
            k = torch.stack([turned(k[p], *ropes[p]) for p in range(count)])
            for p in range(count):
                seen = [key for key in range(p + 1) if sees(config, index, h, p, key)]
                attended[p, h] = (k[seen] @ turned(q[p], *ropes[p]) * scale).softmax(0) @ v[seen]
        x = x + linear(weights, f"{layer}.self_attn.dense", attended.flatten(1))
        normed = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = linear(weights, f"{layer}.mlp.up_proj", normed).view(count, -1, 2).unbind(-1)
        limit = config.gegelu_limit or math.inf
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        inner = gate / (1 + (-1.702 * gate).exp()) * (up + 1)
        x = x + linear(weights, f"{layer}.mlp.down_proj", inner)
    logits = norm("model.final_layernorm", x) @ weights["model.embed_tokens.weight"].T
    return logits / (config.mup_width_multiplier or 1)


def published(model):
    config = PHI3SMALL | {
        "model_type": "phi3small",
        "architectures": ["Phi3SmallForCausalLM"],
        "auto_map": {
            "AutoConfig": "configuration_phi3_small.Phi3SmallConfig",
            "AutoModelForCausalLM": "modeling_phi3_small.Phi3SmallForCausalLM",
            "AutoTokenizer": "tokenization_phi3_small.Phi3SmallTokenizer",
        },
        "attention_bias": False,
        "blocksparse_triton_kernel_block_size": 64,
        "ff_dim_multiplier": None,
        "gegelu_pad_to_256": True,
        "hidden_act": "gegelu",
        "pad_sequence_to_multiple_of_64": True,
        "torch_dtype": "float32",
        "transformers_version": "4.38.1",
    }
    tensors = {f"model.layers.{i}.self_attn.rotary_emb.inv_freq": torch.zeros(8) for i in range(2)}
    return config, tensors | dict(model.named_parameters())


class TestPhi3Small(Checks):
    tiny, oracle, published = map(staticmethod, (tiny_phi3small, oracle, published))


@pytest.mark.parametrize(
    "overrides",
    [
        {"blocksparse_homo_head_pattern": True},
        {"blocksparse_block_size": 2, "blocksparse_vert_stride": 13},
        {"dense_attention_every_n_layers": None, "blocksparse_num_local_blocks": 1},
        {"dense_attention_every_n_layers": 1, "gegelu_limit": None},
        {"mup_use_scaling": False, "mup_embedding_multiplier": None, "mup_width_multiplier": None},
        {"rope_position_scale": 0.25, "num_key_value_heads": 6},
        {"rope_scaling": {key: each for key, each in LONGROPE.items() if "mscale" not in key}},
    ],
    ids=lambda overrides: next(iter(overrides)),
)
def test_matches_the_oracle(overrides):
    model, ids = tiny_phi3small(**overrides), ids_of(1, 30)
    assert error(in_steps(model, ids, [22, 23, 30])[0], oracle(model, ids[0], 22)) < EXACT


def test_longrope_turns_long_for_each_row_as_it_passes_the_short_length(tmp_path):
    model = tiny_phi3small(rope_scaling=LONGROPE)
    config, tensors = published(model)
    load(publish(tmp_path / "a", config | {"rope_scaling": LONGROPE}, tensors)).save_pretrained(
        tmp_path / "b"
    )
    loaded, lengths = load(tmp_path / "b"), [21, 20, 18, 9]
    assert loaded.model.rotary_emb.rope_type == "longrope"
    ids, mask = left_padded(lengths)
    logits = in_steps(loaded, ids, range(17, 22), mask)
    for row, length in enumerate(lengths):
        assert error(logits[row, -length:], oracle(model, ids[row, -length:], length - 4)) < EXACT


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_long_prompt_attends_a_few_queries_at_a_time(attention, monkeypatch):
    model, ids = tiny_phi3small(), ids_of(1, 23)
    model.set_attn_implementation(attention)
    monkeypatch.setattr(phi3small, "_MASK_ELEMENTS", 6 * 23 * 5)
    assert error(model(ids).logits[0], oracle(model, ids[0])) < EXACT


def test_blocks_are_counted_from_the_mask_and_not_from_position_ids():
    model, ids = tiny_phi3small(), ids_of(1, 25)
    mask = torch.ones_like(ids)
    mask[0, 5:8] = 0
    # Rope depends on distances alone.
    logits = model(ids, mask, position_ids=mask.cumsum(1) + 2).logits
    assert error(logits[mask.bool()], oracle(model, ids[mask.bool()])) < EXACT


@pytest.mark.grad
def test_dummy_tokens_are_never_chosen():
    dummies = [202, 3, *range(5, 150)]
    model, ids = tiny_phi3small(dummy_token_indices=dummies), ids_of(1, 6)
    logits, expected = model(ids).logits[0], oracle(model, ids[0])
    is_real = logits[0].isfinite()
    assert (logits[:, dummies] == -math.inf).all() and is_real.sum() == 203 - len(dummies)
    assert error(logits[:, is_real], expected[:, is_real]) < EXACT
    model(ids, labels=torch.full_like(ids, 4)).loss.backward()
    assert model.lm_head.weight.grad.isfinite().all()
    assert is_real[greedy(pair(model, "sym_int4")[0], ids)[0, 6:]].all()


def test_the_default_dummy_tokens_are_those_that_chat_does_not_use():
    logits = tiny_phi3small().finish_logits(torch.zeros(100352))
    tokens = dict(enumerate(Phi3SmallTokenizer.control_tokens, 100256))
    assert logits[:100256].isfinite().all() and max(tokens) == 100351
    assert {index: token for index, token in tokens.items() if logits[index] == 0} == {
        100257: "<|endoftext|>",
        100261: "<|system|>",
        100262: "<|user|>",
        100263: "<|assistant|>",
        100266: "<|end|>",
    }


def test_an_overflow_is_not_clamped():
    mlp = tiny_phi3small().model.layers[0].mlp
    mlp.up_proj.bias[1] = math.inf
    assert not mlp(torch.ones(96)).isfinite().any()


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("hidden_act", "silu", "gegelu"),
        ("ff_dim_multiplier", 4, "ff_intermediate_size"),
        ("num_attention_heads", 3, "multiple of num_key_value_heads"),
        ("blocksparse_vert_stride", 0, "positive integer"),
        ("dummy_token_indices", [203], "below vocab_size"),
        ("rope_scaling", {"type": "yarn", "factor": 4}, "longrope"),
        ("rope_scaling", LONGROPE | {"long_factor": [1]}, "8 numbers"),
    ],
)
def test_refuses_what_it_cannot_run(name, value, remedy):
    with pytest.raises(ValueError, match=f"{name}=.*{remedy}"):
        tiny_phi3small(**{name: value})
