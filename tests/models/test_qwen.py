"""Qwen-1, against Qwen2 up to the trained length and a float64 oracle beyond it."""

import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
import transformers

from support import CACHE, EXACT, cache_of, error, ids_of, left_padded, tiny
from support.native_checks import Checks, float64_weights, in_steps, linear, load, turned
from support.native_models import QWEN, publish, tiny_qwen, write_json
from xpu_llm.kv import DynamicNormalCache


def oracle(model, ids, prompt=None):
    config, weights = model.config, float64_weights(model)
    trained, dim, count = config.seq_length, config.kv_channels, len(ids)
    width, base = int(dim * config.rotary_pct), config.rotary_emb_base
    if config.use_dynamic_ntk:
        factor = max(1, 2 ** math.ceil(math.log2((prompt or count) / trained) + 1) - 1)
        base *= factor ** (width / (width - 2))
    frequencies = [base ** (-index / width) for index in range(0, width, 2)]

    def norm(name, x):
        size = (x.square().mean(-1, keepdim=True) + config.layer_norm_epsilon).sqrt()
        return x / size * weights[f"{name}.weight"]

    x = weights["transformer.wte.weight"][ids]
    for layer in (f"transformer.h.{index}" for index in range(config.num_hidden_layers)):
        merged = linear(weights, f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", x))
        q, k, v = (part.reshape(count, -1, dim).clone() for part in merged.chunk(3, -1))
        attended = torch.zeros_like(v)
        for p in range(count):
            gain = math.log(p + 1, trained) if config.use_logn_attn and p >= trained else 1
            for h in range(config.num_attention_heads):
                k[p, h] = turned(k[p, h], p, frequencies)
                scores = k[: p + 1, h] @ turned(q[p, h], p, frequencies) * gain / math.sqrt(dim)
                attended[p, h] = scores.softmax(0) @ v[: p + 1, h]
        x = x + linear(weights, f"{layer}.attn.c_proj", attended.flatten(1))
        up, gate = (linear(weights, f"{layer}.mlp.w{i}", norm(f"{layer}.ln_2", x)) for i in (1, 2))
        x = x + linear(weights, f"{layer}.mlp.c_proj", up * gate * gate.sigmoid())
    return linear(weights, "lm_head", norm("transformer.ln_f", x))


def published(model):
    config = QWEN | {
        "model_type": "qwen",
        "architectures": ["QWenLMHeadModel"],
        "auto_map": {
            "AutoConfig": "configuration_qwen.QWenConfig",
            "AutoModelForCausalLM": "modeling_qwen.QWenLMHeadModel",
        },
        "bf16": False,
        "fp16": False,
        "fp32": False,
        "onnx_safe": None,
        "scale_attn_weights": True,
        "use_flash_attn": "auto",
        "transformers_version": "4.32.0",
    }
    buffers = {
        "transformer.rotary_emb.inv_freq": torch.zeros(8),
        "transformer.h.0.attn.masked_bias": torch.tensor(-1e4),
    }
    return config, model.state_dict() | buffers


class TestQwen(Checks):
    tiny, oracle, published = map(staticmethod, (tiny_qwen, oracle, published))


def test_is_qwen2_up_to_the_trained_length():
    qwen2 = tiny("qwen2", num_key_value_heads=6)
    given = qwen2.state_dict()
    tensors = {
        "transformer.wte.weight": given["model.embed_tokens.weight"],
        "transformer.ln_f.weight": given["model.norm.weight"],
        "lm_head.weight": given["lm_head.weight"],
    }
    names = {
        "ln_1": "input_layernorm",
        "ln_2": "post_attention_layernorm",
        "attn.c_proj": "self_attn.o_proj",
        "mlp.w1": "mlp.up_proj",
        "mlp.w2": "mlp.gate_proj",
        "mlp.c_proj": "mlp.down_proj",
    }
    for index in range(2):
        ours, theirs = f"transformer.h.{index}", f"model.layers.{index}"
        tensors |= {f"{ours}.{a}.weight": given[f"{theirs}.{b}.weight"] for a, b in names.items()}
        for kind in ("weight", "bias"):
            parts = [given[f"{theirs}.self_attn.{each}_proj.{kind}"] for each in "qkv"]
            tensors[f"{ours}.attn.c_attn.{kind}"] = torch.cat(parts)
    model, ids = tiny_qwen(), ids_of(2, 17)
    model.load_state_dict(tensors)
    assert error(model(ids[:, :16]).logits, qwen2(ids[:, :16]).logits) < EXACT
    assert error(model(ids).logits, qwen2(ids).logits) > 0.01


@pytest.mark.parametrize(
    ("overrides", "prompt"),
    [
        *(({}, prompt) for prompt in (16, 17, 32, 33)),
        ({"use_dynamic_ntk": False}, 20),
        ({"use_logn_attn": False}, 20),
        ({"rotary_pct": 0.5, "rotary_emb_base": 500}, 20),
        ({"no_bias": False, "tie_word_embeddings": True}, 20),
    ],
    ids=str,
)
def test_matches_the_oracle(overrides, prompt):
    model, ids = tiny_qwen(**overrides), ids_of(1, 36)
    actual = in_steps(model, ids, [prompt, prompt + 1, 36])[0]
    assert error(actual, oracle(model, ids[0], prompt)) < EXACT
    is_plain = model.transformer.rotary_emb.rope_type == "default"
    assert is_plain != model.config.use_dynamic_ntk


def test_training_uses_neither_ntk_nor_logn():
    ids = ids_of(1, 20)
    plain = tiny_qwen(use_dynamic_ntk=False, use_logn_attn=False)
    assert torch.equal(tiny_qwen().train()(ids).logits, plain(ids).logits)


@pytest.mark.parametrize("kind", [transformers.DynamicCache, DynamicNormalCache])
@pytest.mark.parametrize(
    ("operation", "argument", "rows"),
    [
        ("reorder_cache", torch.tensor([2, 0, 1]), [2, 0, 1]),
        ("batch_select_indices", torch.tensor([2, 1]), [2, 1]),
        ("batch_repeat_interleave", 2, [0, 0, 1, 1, 2, 2]),
    ],
)
def test_ntk_factors_follow_their_rows(kind, operation, argument, rows):
    model, cache = tiny_qwen(), kind()
    ids, mask = left_padded([41, 21, 9])
    model(ids[:, :-1], mask[:, :-1], **{CACHE: cache})
    # Another caller of the same model.
    model(ids_of(1, 70))
    copies = copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))
    for each in copies:
        getattr(each, operation)(argument)
    expected = model(ids[:, -1:], mask, **{CACHE: cache}).logits[rows]
    for each in copies:
        assert error(model(ids[rows, -1:], mask[rows], **{CACHE: each}).logits, expected) < EXACT


def test_a_cache_is_freed_at_once_and_an_emptied_one_starts_anew():
    model, cache = tiny_qwen(), DynamicNormalCache()
    model(*left_padded([40, 9]), **{CACHE: cache})
    cache.reset()
    ids = ids_of(3, 12)
    assert error(in_steps(model, ids, [8, 12], cache=cache), model(ids).logits) < EXACT
    cache.reorder_cache(torch.tensor([1, 2, 0]))
    gc.disable()
    try:
        alive = weakref.ref(cache)
        del cache
        assert alive() is None
    finally:
        gc.enable()


def test_a_cache_that_lost_its_factors_is_refused_unless_it_is_short():
    model, ids = tiny_qwen(), ids_of(1, 20)

    def rebuilt(length):
        cache = cache_of(model(ids[:, :length]))
        return DynamicNormalCache([(layer.keys, layer.values) for layer in cache.layers])

    actual = model(ids[:, 10:], **{CACHE: rebuilt(10)}).logits
    assert error(actual[0], oracle(model, ids[0], 10)[10:]) < EXACT
    with pytest.raises(ValueError, match=r"loses the dynamic NTK factor.*Run the prompt again"):
        model(ids[:, 18:], **{CACHE: rebuilt(18)})


def test_a_converted_cache_keeps_its_factors():
    model, ids = tiny_qwen(), ids_of(1, 20)
    cache = cache_of(model(ids[:, :18]))
    converted = DynamicNormalCache.from_legacy_cache(cache)
    actual, expected = (model(ids[:, 18:], **{CACHE: each}).logits for each in (converted, cache))
    assert error(actual, expected) < EXACT


def test_rows_changed_behind_the_caches_back_are_refused():
    model = tiny_qwen()
    ids, mask = left_padded([41, 21, 9])
    cache = cache_of(model(ids[:, :-1], mask[:, :-1]))
    for layer in cache.layers:
        layer.batch_select_indices([0, 2])
    with pytest.raises(ValueError, match="factors for 3 sequences, and got 2"):
        model(ids[::2, -1:], mask[::2], **{CACHE: cache})


def test_the_first_releases_names_and_the_dtype_flags(tmp_path):
    model = tiny_qwen()
    config, tensors = published(model)
    for old, new in {
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_layer": "num_hidden_layers",
        "ffn_hidden_size": "intermediate_size",
    }.items():
        config[old] = config.pop(new)
    folder, ids = publish(tmp_path, config | {"bf16": True}, tensors), ids_of(1, 5)
    assert load(folder).dtype == torch.bfloat16
    assert load(folder, fp16=True).dtype == torch.float16
    assert error(load(folder, dtype=torch.float32)(ids).logits, model(ids).logits) < EXACT


@pytest.mark.parametrize(
    ("format", "ends"), [("chatml", [151643, 151645, 151644]), ("raw", 151643)]
)
def test_a_chat_model_stops_at_the_end_of_its_turn(format, ends, tmp_path):
    folder = publish(tmp_path, *published(tiny_qwen()))
    generation = {"chat_format": format, "eos_token_id": 151643, "max_window_size": 6144}
    sampling = {"do_sample": True, "top_k": 0, "top_p": 0.8, "max_new_tokens": 3}
    write_json(folder / "generation_config.json", generation | sampling)
    model = load(folder)
    assert model.generation_config.eos_token_id == ends
    assert model.generate(ids_of(1, 4), attention_mask=torch.ones(1, 4)).shape == (1, 7)


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("visual", {"layers": 48}, "Qwen2-VL"),
        ("rotary_pct", 1.5, "even number"),
        ("rotary_pct", 0.33, "even number"),
        ("seq_length", None, "positive integer"),
        ("apply_residual_connection_post_layernorm", True, "trained without"),
    ],
)
def test_refuses_what_it_cannot_run(name, value, remedy):
    with pytest.raises(ValueError, match=f"{name}=.*{remedy}"):
        tiny_qwen(**{name: value})
