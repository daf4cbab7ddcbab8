import math
import random
import re
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

from support import (
    EXACT,
    ROUNDED,
    VOCABULARY,
    dequantized,
    error,
    greedy,
    ids_of,
    same_tensors,
    tiny,
)
from support.gguf_writer import converted
from xpu_llm import AutoModelForCausalLM, CheckpointError, explain
from xpu_llm.importers.gguf import tensors as gguf_tensors
from xpu_llm.quant import PackedWeight

load = AutoModelForCausalLM.from_gguf
# Rows of whole K-quant blocks, and heads that end within a tile.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 32}
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def small(model_type="llama", **overrides):
    return tiny(model_type, **SMALL | overrides)


def wide():
    return tiny(**WIDE, num_hidden_layers=1, num_key_value_heads=16)


def formats_of(model):
    weights = (each for each in model.parameters() if isinstance(each, PackedWeight))
    return {weight.matrix.format.name for weight in weights}


def logits(model, length=24):
    return model(ids_of(1, length)).logits


def saved_and_loaded(model, folder):
    model.save_low_bit(folder / "saved")
    return AutoModelForCausalLM.load_low_bit(folder / "saved")


def refused(path, kind, cause):
    with pytest.raises(kind, match=cause) as caught:
        load(path)
    assert path.name in str(caught.value)


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        ("Q4_0", "sym_int4"),
        ("Q4_1", "asym_int4"),
        ("Q5_0", "sym_int5"),
        ("Q5_1", "asym_int5"),
        ("Q8_0", "sym_int8"),
        ("IQ4_NL", "iq4_nl"),
        ("Q4_K", "q4_k"),
        ("Q5_K", "q5_k"),
        ("Q6_K", "q6_k"),
        ("Q2_K", "q2_k"),
        ("IQ2_XXS", "iq2_xxs"),
        ("F16", "fp16"),
        ("BF16", "bf16"),
    ],
)
def test_a_type_keeps_its_values_and_runs_fused(kind, format, path, runs, monkeypatch):
    monkeypatch.setattr(gguf_tensors, "_SLAB_ELEMENTS", 48 * 256)
    stock = wide()
    model, _ = load(converted(stock, Type[kind]).write(path))
    assert formats_of(model) == {format}
    assert same_tensors(dequantized(model), dequantized(stock))
    assert not any("requantized" in note for note in explain(model).notes)
    runs.clear()
    assert error(logits(model), logits(stock)) < ROUNDED
    assert runs.fused == ["cpu"]


@pytest.mark.parametrize("kind", [Type.Q4_0, Type.F32])
def test_rows_are_reordered_where_a_head_crosses_slabs(kind, path, monkeypatch):
    monkeypatch.setattr(gguf_tensors, "_SLAB_ELEMENTS", 16 * 64)
    stock = small(head_dim=24, attention_bias=True)
    model, _ = load(converted(stock, kind).write(path))
    assert same_tensors(dequantized(model), dequantized(stock))


@pytest.mark.parametrize(
    ("kind", "format", "loss"),
    [
        ("TQ2_0", "q2_k", 2**-11),
    ],
)
def test_other_types_are_requantized_with_a_note(kind, format, loss, path):
    if kind not in Type.__members__:
        pytest.skip("this gguf package is older than the type")
    stock = wide()
    model, _ = load(converted(stock, attn_q=Type[kind]).write(path))
    actual, expected = (m.model.layers[0].self_attn.q_proj.weight for m in (model, stock))
    assert (actual.dequantize() - expected).norm() < loss * expected.norm()
    assert formats_of(model) == {format}
    assert any(f"from {kind} to {format}" in note for note in explain(model).notes)


def test_a_mixed_file_saves_and_loads_back(path, runs):
    stock = wide()
    kinds = {"attn_v": Type.Q6_K, "token_embd": Type.F16, "ffn_up": Type.F32}
    model, _ = load(converted(stock, Type.Q4_K, **kinds).write(path))
    again = saved_and_loaded(model, path.parent)
    assert formats_of(again) == {"q4_k", "q6_k", "fp16"}
    assert same_tensors(dequantized(again), dequantized(stock))
    before = logits(model)
    runs.clear()
    assert torch.equal(logits(again), before)
    assert runs.fused == ["cpu"]


GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 5}
ARCHITECTURES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "qwen2": {"rms_norm_eps": 0.01},
    "qwen3": {"head_dim": 32},
    "starcoder2": {"sliding_window": 5, "norm_epsilon": 0.01},
    "gpt2": {"n_inner": 96, "num_key_value_heads": 4},
    "phi3": {"sliding_window": 5},
    "gemma": {"head_dim": 32},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": GEMMA | {"num_hidden_layers": 6},
}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_an_architecture_matches_its_source(model_type, path):
    stock = small(model_type, **ARCHITECTURES[model_type])
    stock.set_attn_implementation("eager")
    contents = converted(stock, Type.F16, attn_output=Type.F32, attn_qkv=Type.F32)
    model, _ = load(contents.write(path))
    assert isinstance(model, type(stock))
    assert error(logits(model), logits(stock)) < EXACT
    is_tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    assert is_tied == stock.config.tie_word_embeddings
    assert torch.equal(logits(saved_and_loaded(model, path.parent)), logits(model))


def with_rope(model_type="llama", **parameters):
    rope = {"rope_theta": 50000.0} | parameters
    original = rope.get("original_max_position_embeddings")
    extra = {"original_max_position_embeddings": original} if model_type == "phi3" else {}
    return small(model_type, rope_parameters=rope, max_position_embeddings=16384, **extra)


@pytest.mark.parametrize(("original", "rope_type"), [(8192, "llama3"), (32, "longrope")])
def test_llama3_frequencies(original, rope_type, path, runs):
    stock = with_rope(
        rope_type="llama3",
        factor=32.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=original,
    )
    scaled = stock.model.rotary_emb.inv_freq
    divisors = 50000 ** -(torch.arange(8) / 8) / scaled
    model, _ = load(converted(stock).add_floats("rope_freqs.weight", divisors).write(path))
    model = saved_and_loaded(model, path.parent)
    assert model.config.rope_parameters["rope_type"] == rope_type
    assert torch.allclose(model.model.rotary_emb.inv_freq, scaled, rtol=1e-5, atol=0)
    runs.clear()
    assert error(logits(model), logits(stock)) < EXACT
    assert runs.fused == ["cpu"]


@pytest.mark.parametrize("kind", ["linear", "yarn"])
def test_rope_scaling(kind, path):
    extra = {"original_max_position_embeddings": 4096} if kind == "yarn" else {}
    stock = with_rope(rope_type=kind, factor=4.0, **extra)
    keys = {"type": kind, "factor": 4.0, "original_context_length": 4096}
    contents = converted(stock).update({f"*.rope.scaling.{k}": v for k, v in keys.items()})
    assert error(logits(load(contents.write(path))[0]), logits(stock)) < EXACT


def test_longrope_over_part_of_a_head(path):
    factors = {"short": [1 + i / 4 for i in range(6)], "long": [3.0 + i for i in range(6)]}
    stock = with_rope(
        "phi3",
        rope_type="longrope",
        partial_rotary_factor=0.75,
        original_max_position_embeddings=16,
        factor=1024.0,
        **{f"{name}_factor": values for name, values in factors.items()},
    )
    contents = converted(stock).update(
        {
            "*.rope.dimension_count": 12,
            "*.rope.scaling.original_context_length": 16,
            "*.rope.scaling.attn_factor": math.sqrt(3.5),
        }
    )
    for name, values in factors.items():
        contents.add_floats(f"rope_factors_{name}.weight", values)
    model, _ = load(contents.write(path))
    for length in (12, 24):
        assert error(logits(model, length), logits(stock, length)) < EXACT


def test_options_and_a_path_in_the_home_folder(path, monkeypatch, runs):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(path.parent))
    stock = small(tie_word_embeddings=True)
    converted(stock, Type.Q4_0).write(path)
    model, tokenizer = load("~/model.gguf", modules_to_not_convert=["lm_head"], backend="torch")
    assert type(model.lm_head.weight) is torch.nn.Parameter
    assert same_tensors(dequantized(model), dequantized(stock))
    runs.clear()
    logits(model)
    assert runs.fused == ["torch"]
    assert tokenizer is None
    assert any("no tokenizer" in note for note in explain(model).notes)

    with pytest.warns(UserWarning, match="mixed_precision leaves the low-bit weights"):
        mixed, _ = load(path, mixed_precision=True)
    assert same_tensors(dequantized(mixed), dequantized(stock))

    half, _ = load(path, dtype=torch.bfloat16)
    assert logits(half).dtype == torch.bfloat16
    assert torch.equal(half.lm_head.weight.matrix.decode(torch.float32), stock.lm_head.weight)


def test_a_split_file(path):
    stock = small()
    converted(stock, Type.Q8_0).write(path, split_max_tensors=8, small_first_shard=True)
    parts = sorted(path.parent.iterdir())
    for part in (parts[0], parts[-1]):
        assert same_tensors(dequantized(load(part)[0]), dequantized(stock))
    parts[1].rename(path)
    refused(path, CheckpointError, "one of 4 parts")
    with pytest.raises(CheckpointError, match=f"{parts[1].name} is missing"):
        load(parts[0])


def with_tokens(kind, tokens, types, **keys):
    keys = {"model": kind, "tokens": tokens, "token_type": types} | keys
    contents = converted(small(vocab_size=len(tokens) + 3, num_hidden_layers=1), Type.Q4_0)
    return contents.update({f"tokenizer.ggml.{key}": value for key, value in keys.items()})


def byte_level(pre="smollm", **keys):
    merges = ["h i", "1 2", "12 3", "123 4", "Ġ hi"]
    words = [*sorted(ByteLevel.alphabet()), *(each.replace(" ", "") for each in merges), "whole"]
    tokens = ["<s>", "<|endoftext|>", "<|im_end|>", "<think>", *words]
    types = [3, 3, 3, 4] + [1] * len(words)
    keys = {"pre": pre, "merges": merges, "bos_token_id": 0, "eos_token_id": 1} | keys
    return with_tokens("gpt2", tokens, types, **keys)


def pieces(tokenizer, text):
    return " ".join(tokenizer.convert_ids_to_tokens(tokenizer(text).input_ids))


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "w h o l e Ġhi Ġ 1234"),
        ("smollm", "w h o l e Ġhi Ġ 1 2 3 4"),
        ("qwen2", "w h o l e Ġhi Ġ 1 2 3 4"),
        ("llama-bpe", "<s> whole Ġhi Ġ 123 4"),
        ("tekken", "<s> whole Ġhi Ġ 1 2 3 4"),
        ("gpt-4o", "w h o l e Ġhi Ġ 123 4"),
    ],
)
def test_text_is_split_by_the_files_rule(pre, expected, path):
    _, tokenizer = load(byte_level(pre).write(path))
    assert pieces(tokenizer, "whole hi 1234") == expected
    text = "naïve  日本語\n<think> it's ."
    assert tokenizer.decode(tokenizer(text + "<|im_end|>").input_ids, True) == text


def test_chat_template_and_endings(path):
    template = "{{ bos_token }}{{ messages[0].content }}<|im_end|>"
    contents = byte_level(add_bos_token=True).update({"tokenizer.chat_template": template})
    model, tokenizer = load(contents.write(path))
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}])["input_ids"]
    assert tokenizer.convert_ids_to_tokens(ids) == ["<s>", "hi", "<|im_end|>"]
    assert pieces(tokenizer, "hi<think>") == "<s> hi <think>"
    generation = saved_and_loaded(model, path.parent).generation_config
    assert (generation.bos_token_id, generation.eos_token_id) == (0, [1, 2])


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [(None, "<s> ▁a ▁a bc <0xC3> <0xA9>"), (False, "<s> a ▁a bc <0xC3> <0xA9>")],
)
def test_sentencepiece_merges_by_score(prefix, expected, path):
    scores = {"ab": -3.0, "▁a": -2.0, "bc": -1.0, "a": -9.0, "b": -9.0, "c": -9.0, "▁": -9.0}
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", *scores]
    types = [2, 3, 3, 6, 6] + [1] * len(scores)
    keys = {"scores": [0.0] * 5 + list(scores.values()), "add_space_prefix": prefix}
    model, tokenizer = load(with_tokens("llama", tokens, types, **keys).write(path))
    assert pieces(tokenizer, "a abcé") == expected
    assert tokenizer.decode(tokenizer("a abcé").input_ids, True) == "a abcé"
    assert model.generation_config.eos_token_id == 2


def sentencepiece(*words, **keys):
    tokens = ["<unk>", "<s>", "<eos>", "a", *words]
    types = [2, 3, 3] + [1] * (1 + len(words))
    return with_tokens("llama", tokens, types, add_space_prefix=False, **keys)


def test_an_end_of_turn_of_the_normal_type_is_a_control_token(path):
    model, tokenizer = load(sentencepiece("<end_of_turn>").write(path))
    assert pieces(tokenizer, "a<end_of_turn>") == "<s> a <end_of_turn>"
    assert tokenizer.decode([3, 4], True) == "a"
    assert greedy(model, torch.tensor([[1, 3]]), sequence_bias=[[[4], 1e4]]).tolist() == [[1, 3, 4]]


@pytest.mark.parametrize(
    ("words", "keys", "endings"),
    [
        (["</s>", "b", "<|end|>", "[EOT]", "<end_of_utterance>"], {}, [2, 4, 6, 7, 8]),
        (["<|fim_prefix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"], {}, [2, 5, 6, 7]),
        (["<|fim_pad|>", "b"], {"fim_pad_token_id": 5}, [2, 5]),
        (["<|end|>", "<|return|>", "<|call|>"], {}, [2, 5, 6]),
        (["<|end|>", "<|flush|>", "<|calls|>"], {}, [2, 5, 6]),
        (["</s>", "<turn|>", "<|tool_response>"], {}, [2, 5, 6]),
        (["b", "c"], {"eos_token_ids": [2, 5]}, [2, 5]),
    ],
)
def test_generation_ends_at_the_tokens_that_end_it_in_llama_cpp(words, keys, endings, path):
    model, _ = load(sentencepiece(*words, **keys).write(path))
    assert model.generation_config.eos_token_id == endings


def test_suppressed_tokens_are_not_generated(path):
    ids, contents = torch.tensor([[1, 3]]), sentencepiece("b", "c")
    first = int(greedy(load(contents.write(path))[0], ids, 1)[0, -1])
    model, _ = load(contents.update({"tokenizer.ggml.suppress_tokens": [first]}).write(path))
    assert first not in greedy(model, ids)[0, 2:]


def test_keys_that_change_nothing(path):
    idle = {"mask_token_id": 0, "add_padding_token": True, "normalizer.lowercase": False}
    contents = byte_level(**idle, scores=[0.0], remove_extra_whitespaces=True)
    contents.update({"quantize.imatrix.chunks_count": 9, "uploader.quantized_on": "a laptop"})
    contents.update({"*.attention.scale": 0.5, "*.pooling_type": 3, "uploader.version": 2})
    assert pieces(load(contents.write(path))[1], "hi") == "hi"


@pytest.mark.parametrize(
    "keys", [{"pre": "new"}, {"model": "rwkv"}, {"normalizer.lowercase": True}]
)
def test_an_unknown_tokenizer_is_refused_or_left_out(keys, path):
    refused(byte_level(**keys).write(path), ValueError, "with_tokenizer=False")
    model, tokenizer = load(path, with_tokenizer=False)
    assert tokenizer is None
    assert model.generation_config.eos_token_id == [1, 2]


@pytest.mark.parametrize(
    ("values", "kind", "cause"),
    [
        ({"general.type": "adapter"}, ValueError, "'adapter'"),
        ({"*.expert_count": 8}, CheckpointError, "lacks llama.expert_used_count"),
        ({"prism.hadamard.block_size": 32}, ValueError, "prism.hadamard"),
        ({"tokenizer.ggml.eos_token_ids": [VOCABULARY]}, CheckpointError, "eos_token_ids"),
        ({"*.attention.causal": False}, ValueError, "attention.causal"),
        ({"*.attention.head_count_kv": [2, 1]}, ValueError, "layer by layer"),
        ({"*.rope.dimension_count": 8}, ValueError, "dimension_count is 8"),
        ({"*.rope.scaling.type": "new"}, ValueError, "rope scaling is 'new'"),
        ({"*.rope.scaling.attn_factor": 2.0}, ValueError, "attention factor 2"),
        ({"*.rope.freq_base": math.nan}, CheckpointError, "freq_base is nan"),
        ({"*.block_count": 2**31 - 1}, CheckpointError, "block_count"),
        ({"*.block_count": 1}, CheckpointError, "block_count is 1, not 2"),
        ({"*.attention.head_count": 0}, CheckpointError, "head_count is 0"),
        ({"*.feed_forward_length": 2**20}, CheckpointError, "its metadata makes it"),
        ({"*.embedding_length": "wide"}, CheckpointError, "is no int"),
        ({"*.context_length": None}, CheckpointError, "lacks llama.context_length"),
        ({"tokenizer.ggml.eos_token_id": VOCABULARY}, CheckpointError, "eos_token_id"),
    ],
)
def test_metadata_that_cannot_be_honoured(values, kind, cause, path):
    refused(converted(small()).update(values).write(path), kind, cause)


def test_tensors_that_cannot_be_honoured(path):
    contents, name = converted(small(), Type.Q4_0), "blk.1.ffn_up.weight"
    data, _ = contents.tensors.pop(name)
    refused(contents.write(path), CheckpointError, f"lacks {name}")
    contents.tensors[name] = np.zeros((96, 64), np.int32), Type.I32
    refused(contents.write(path), ValueError, "tensor type I32")
    contents.tensors[name] = data, Type.Q4_0
    data[5, :2] = 255
    refused(contents.write(path), CheckpointError, f"{name} holds NaN")
    refused(
        contents.add_floats("output.bias", [0] * VOCABULARY).write(path), ValueError, "no place"
    )


def test_files_of_another_kind(path):
    refused(path, FileNotFoundError, "not a file")
    for start in (b"", b"version https://git-lfs"):
        path.write_bytes(start)
        refused(path, CheckpointError, "not a GGUF file")
    contents = converted(small())
    refused(contents.write(path, endianess=gguf.GGUFEndian.BIG), ValueError, "big-endian")
    contents.architecture = "mamba"
    refused(contents.write(path), ValueError, "'mamba' is not one of .*llama")


@pytest.mark.parametrize(
    ("after", "skip", "layout", "kind", "cause"),
    [
        (b"GGUF", 0, "<I", ValueError, "version"),
        (b"GGUF", 4, "<Q", CheckpointError, "claims .* tensors"),
        (b"GGUF", 12, "<Q", CheckpointError, "claims .* keys"),
        (b"GGUF", 20, "<Q", CheckpointError, "bytes for a string"),
        (b"general.architecture", 0, "<I", CheckpointError, "value type"),
        (b"general.architecture", 4, "<Q", CheckpointError, "bytes for a string"),
        (b"ggml.tokens", 8, "<Q", CheckpointError, "claims .* values"),
        (b"ggml.token_type", 8, "<Q", CheckpointError, "claims .* values"),
        (b"token_embd.weight", 0, "<I", CheckpointError, "axes"),
        (b"token_embd.weight", 12, "<Q", CheckpointError, "does not start where"),
        (b"token_embd.weight", 20, "<I", ValueError, "unknown tensor type"),
        (b"token_embd.weight", 24, "<Q", CheckpointError, "does not start where"),
    ],
)
def test_an_absurd_size_is_refused_before_any_allocation(after, skip, layout, kind, cause, path):
    data = bytearray(byte_level().write(path).read_bytes())
    struct.pack_into(layout, data, data.index(after) + len(after) + skip, 2**31 - 1)
    path.write_bytes(data)
    tracemalloc.start()
    try:
        refused(path, kind, cause)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_truncated_file(path):
    data = byte_level().write(path).read_bytes()
    for size in [4, 23, len(data) - 33, *random.Random(0).sample(range(24, len(data) - 33), 40)]:
        path.write_bytes(data[:size])
        refused(path, CheckpointError, "truncated or damaged: .* again")


def test_a_corrupted_header_is_refused_or_leaves_the_weights_alone(path):
    data = byte_level().write(path).read_bytes()
    expected = dequantized(load(path)[0])
    vocabulary = range(data.index(b"<think>"), data.index(b"tokenizer.ggml.pre"))
    end = gguf.GGUFReader(path).data_offset
    places = [at for at in range(end) if at not in vocabulary or at % 16 == 0]
    rng, refusals = random.Random(0), 0
    for at in rng.sample(places, 250):
        changed = bytearray(data)
        changed[at] ^= rng.choice([1, 2, 16, 128, 255])
        path.write_bytes(changed)
        try:
            model, _ = load(path)
        except (CheckpointError, ValueError) as refusal:
            assert re.match(rf"{re.escape(str(path))} .+\. [A-Z].+\.$", str(refusal)), at
            refusals += 1
        else:
            assert same_tensors(dequantized(model), expected), at
    assert refusals > 200
