"""Low-bit experts on the eager path."""

import copy
import json
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from support import EXACT, dequantized, error, ids_of, pair, same_tensors, tiny
from xpu_llm import AutoModelForCausalLM, CheckpointError, explain, optimize_model
from xpu_llm.checkpoints.mapped import MappedFiles
from xpu_llm.quant import CHOICES, PackedExperts, PackedWeight, convert
from xpu_llm.quant.matrix import PackedMatrix

IDS = ids_of(2, 5)
_FOUR = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
KINDS = {
    "mixtral": _FOUR,
    "qwen2_moe": _QWEN | {"shared_expert_intermediate_size": 32},
    # Square, so that a mistaken transposition would raise nothing.
    "gpt_oss": _FOUR | {"head_dim": 16, "intermediate_size": 96},
    "granitemoe": _FOUR,
    "phimoe": _FOUR,
    "llama4_text": _FOUR | {"head_dim": 16, "intermediate_size_mlp": 32},
    "jetmoe": _FOUR | {"kv_channels": 16, "num_attention_heads": 4},
    "aria_text": {"moe_num_experts": 4, "moe_topk": 2},
    "nemotron_h": {
        "layers_block_type": ["moe"],
        "n_routed_experts": 4,
        "moe_intermediate_size": 40,
        "moe_shared_expert_intermediate_size": 32,
    },
    "dbrx": {
        "d_model": 96,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 40, "moe_num_experts": 4, "moe_top_k": 2},
    },
}


def moe(kind="mixtral", **overrides):
    return tiny(kind, num_hidden_layers=1, **KINDS[kind] | overrides)


def stacks(model):
    found = convert.packed_weights(model)
    return {name: each for name, each in found if isinstance(each, PackedExperts)}


def experts_of(model):
    return model.model.layers[0].mlp.experts


def logits(model, ids=IDS):
    return model(ids, use_cache=False).logits


@pytest.mark.parametrize("kind", KINDS)
def test_a_token_runs_only_its_experts_on_the_kernels(kind, monkeypatch):
    model = moe(kind)
    ours, stock = pair(model, "sym_int4", backend="torch", optimize_llm=False)
    assert len(stacks(ours)) >= 2 and "unknown kind" not in str(explain(ours))
    for name, weight in stacks(ours).items():
        assert 0.01 < error(weight.dequantize(), model.get_parameter(name)) < 0.15
    assert error(logits(ours), logits(stock)) < EXACT

    used, multiply = [], PackedMatrix.multiply
    monkeypatch.setattr(PackedMatrix, "decode", lambda *_: pytest.fail("dequantized"))
    monkeypatch.setattr(
        PackedMatrix, "multiply", lambda self, x: used.extend([self] * len(x)) or multiply(self, x)
    )
    logits(ours, IDS[:1, :1])
    for weight in stacks(ours).values():
        assert sum(weight.matrix.expert(index) in used for index in range(4)) == 2


@pytest.mark.parametrize("kind", KINDS)
def test_routers_stay_float(kind):
    model = optimize_model(moe(kind), optimize_llm=False)
    assert all(len(w) > 4 for _, w in convert.packed_weights(model) if type(w) is PackedWeight)


@pytest.mark.parametrize("format", CHOICES)
def test_every_format_is_laid_out_for_the_kernels(format):
    model = experts_of(moe("qwen2_moe", moe_intermediate_size=42))
    ours, stock = pair(model, format)
    for name, weight in stacks(ours).items():
        stack, floats = weight.matrix, model.get_parameter(name)
        assert (stack.count, stack.rows, stack.columns) == weight.shape == floats.shape
        assert stack.data.is_contiguous() and len(stack.data) == stack.count
        assert stack.data.stride(0) % 16 == 0 or stack.data.is_floating_point()
        alone = nn.Linear(stack.columns, stack.rows, bias=False)
        alone.weight.copy_(floats[3])
        assert stack.expert(3).data.data_ptr() == stack.data[3].data_ptr()
        assert torch.equal(stack.expert(3).data, optimize_model(alone, format).weight.packed)
    call = torch.randn(3, 96), torch.tensor([[0, 1], [3, 1], [2, 0]]), torch.rand(3, 2)
    stock.config._experts_implementation = "eager"
    assert error(ours(*call), stock(*call)) < 0.03


def test_the_backend_runs_them(backend, runs):
    ours = optimize_model(optimize_model(moe(), optimize_llm=False), None, False, backend=backend)
    experts_of(ours)(torch.randn(1, 96), torch.tensor([[0, 3]]), torch.ones(1, 2))
    assert [run.backend for run in runs] == [backend] * 4


@pytest.mark.grad
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "llama4_text", "jetmoe", "dbrx"])
def test_gradients_reach_the_input(kind):
    gradients, embeds = [], torch.randn(1, 3, 96, requires_grad=True)
    for model in pair(moe(kind), "sym_int4", backend="torch", optimize_llm=False):
        loss = model(inputs_embeds=embeds, use_cache=False).logits.square().sum()
        gradients += torch.autograd.grad(loss, embeds)
    assert error(*gradients) < EXACT


@pytest.mark.parametrize(
    ("kind", "low_bit"),
    [
        *((kind, "sym_int4") for kind in KINDS),
        ("gpt_oss", "fp16"),
        ("dbrx", "bf16"),
        ("mixtral", "fp8"),
    ],
)
def test_loading_and_saving(kind, low_bit, tmp_path):
    model, options = moe(kind), {"optimize_llm": False}
    model.save_pretrained(tmp_path / "floats")
    optimize_model(model, low_bit, **options).save_low_bit(tmp_path / "saved")
    load = AutoModelForCausalLM.from_pretrained
    for each in (
        load(tmp_path / "floats", load_in_low_bit=low_bit, **options),
        load(tmp_path / "saved"),
    ):
        assert stacks(each).keys() == stacks(model).keys()
        assert same_tensors(each.state_dict(), model.state_dict())
        assert torch.equal(logits(each), logits(model))


def test_experts_are_packed_as_they_arrive_and_their_pages_given_back(tmp_path, monkeypatch):
    moe().save_pretrained(tmp_path)
    released, release = [], MappedFiles.release
    monkeypatch.setattr(
        MappedFiles, "release", lambda self, x: released.append(x.shape) or release(self, x)
    )
    monkeypatch.setattr("xpu_llm.loading.in_place.pack", lambda *_: pytest.fail("held as floats"))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True)
    assert released.count((136, 96)) == 8
    assert len(stacks(pickle.loads(pickle.dumps(model)))) == 2


def test_a_checkpoint_that_lacks_an_expert_is_refused(tmp_path):
    moe().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    kept = {name: each.clone() for name, each in tensors.items() if "experts.3." not in name}
    save_file(kept, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(CheckpointError, match=r"is \[3, .* makes it \[4, "):
        AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True)


def test_a_wrong_count_of_experts_is_refused(tmp_path):
    optimize_model(moe()).save_low_bit(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_local_experts": 3}))
    with pytest.raises(CheckpointError, match=r"is \[4, .* makes it \[3, "):
        AutoModelForCausalLM.load_low_bit(tmp_path)


def test_a_checkpoint_with_float_experts_and_packed_gates_loads_unchanged(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(convert, "stacks_of", lambda module: {})
        earlier.setattr(convert, "routers", lambda model: set())
        model = optimize_model(moe("qwen2_moe"), optimize_llm=False)
    model.save_low_bit(tmp_path)
    loaded = AutoModelForCausalLM.load_low_bit(tmp_path)
    assert isinstance(loaded.model.layers[0].mlp.shared_expert_gate.weight, PackedWeight)
    assert not stacks(loaded) and same_tensors(loaded.state_dict(), model.state_dict())
    assert torch.equal(logits(loaded), logits(model))
    assert "saved as floats" in str(explain(loaded))


def test_options_name_experts():
    def formats(low_bit, **options):
        model = optimize_model(moe(), low_bit, **options)
        return {name.split(".")[-1]: w.matrix.format.name for name, w in stacks(model).items()}

    mixed = {"gate_up_proj": "sym_int4", "down_proj": "q6_k"}
    assert formats({"*": "sym_int4", "down_proj": "q6_k"}) == mixed
    assert formats("sym_int4", mixed_precision=True) == mixed
    assert formats({"experts": "nf4"}) == dict.fromkeys(mixed, "nf4")
    assert formats("nf4", modules_to_not_convert=["experts"]) == {}
    model = optimize_model(moe(), modules_to_not_convert=["down_proj"])
    assert len(stacks(model)) == 1 and "no module is called" not in str(explain(model))


@pytest.mark.parametrize("kind", ["mixtral", "llama4_text", "dbrx"])
def test_calibration_reaches_every_projection(kind):
    plain, fitted = (stacks(optimize_model(moe(kind), calibration=each)) for each in (None, IDS))
    for name in plain:
        assert not torch.equal(plain[name].packed, fitted[name].packed)


@pytest.mark.parametrize("kind", ["gpt_oss", "dbrx"])
def test_copies_casts_and_state_dicts(kind):
    model = optimize_model(moe(kind), optimize_llm=False)
    expected, state = logits(model), copy.deepcopy(model.state_dict())
    names = dict(model.named_parameters())
    assert explain(model).weight_bytes == sum(state[name].nbytes for name in names)
    emptied = copy.deepcopy(model)
    for weight in stacks(emptied).values():
        weight.zero_()
    assert not torch.equal(logits(emptied), expected)
    assigned = copy.deepcopy(emptied)
    emptied.load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    for each in (model, emptied, assigned, pickle.loads(pickle.dumps(model))):
        assert len(stacks(each)) >= 2 and torch.equal(logits(each), expected)
    with torch.inference_mode():
        assert torch.equal(logits(model), expected)

    for name, weight in stacks(model.bfloat16()).items():
        assert weight.dtype == torch.bfloat16 and torch.equal(weight.packed, state[name])
    assert logits(model).dtype == torch.bfloat16
    assert all(weight.packed.is_meta for weight in stacks(model.to("meta")).values())


def test_floats_in_a_state_dict_are_not_taken_for_16_bit_data():
    stock = experts_of(moe("gpt_oss")).bfloat16()
    ours = optimize_model(copy.deepcopy(stock), "bf16")
    ours.load_state_dict(stock.state_dict())
    assert torch.equal(ours.down_proj.dequantize(), stock.down_proj)


def test_writing_to_one_expert_leaves_the_others():
    experts = optimize_model(experts_of(moe()), "sym_int4")
    before, new = dequantized(experts)["down_proj"], torch.randn(96, 136)
    unscaled = optimize_model(nn.Linear(136, 96), "sym_int4").weight
    unscaled = unscaled.with_data(unscaled.matrix.segment().data)
    experts.down_proj[1], experts.down_proj[-1] = new, unscaled
    after = experts.down_proj.dequantize()
    assert error(after[1], new) < 0.15 and error(after[3], unscaled.dequantize()) < 0.15
    assert torch.equal(after[::2], before[::2])


def test_a_damaged_expert_is_named_and_the_model_left_as_it_was():
    model = moe()
    experts_of(model).down_proj[2, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"Expert 2 of .*down_proj holds NaN"):
        optimize_model(model)
    assert not any(convert.packed_weights(model))


def test_experts_of_an_unknown_kind_stay_float_with_a_note():
    model = nn.ModuleDict({"experts": nn.ParameterDict({"w": torch.ones(2, 16, 32)})})
    assert "experts of an unknown kind): experts.w" in str(explain(optimize_model(model)))


def test_experts_that_transformers_turns_while_loading(tmp_path):
    text = _QWEN | {"hidden_size": 64, "num_hidden_layers": 1, "vocab_size": 32, "head_dim": 16}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "patch_size": 2, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    model = optimize_model(transformers.Qwen3VLMoeForConditionalGeneration(config))
    model.save_low_bit(tmp_path)
    loaded = transformers.Qwen3VLMoeForConditionalGeneration.from_pretrained(tmp_path)
    assert stacks(loaded) and same_tensors(loaded.state_dict(), model.state_dict())
