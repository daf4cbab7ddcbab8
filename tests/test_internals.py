"""Each private name of PyTorch and Transformers that we rely on is still where it was."""

import inspect

import peft
import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from transformers.quantizers import HfQuantizer

from census import tiny_model
from support import error, ids_of, tiny
from xpu_llm import AutoModelForCausalLM, SlowPathWarning, internals, optimize_model


@pytest.mark.parametrize(
    ("owner", "name", "parameters"),
    [
        (nn.Module, "_apply", ["fn", "recurse"]),
        (nn.Module, "_save_to_state_dict", ["destination", "prefix", "keep_vars"]),
        (nn.Module, "_load_from_state_dict", ["state_dict", "prefix"]),
        (transformers.PreTrainedModel, "_get_dtype_plan", ["dtype"]),
        (transformers.PreTrainedModel, "_init_weights", ["module"]),
        (
            transformers.GenerationMixin,
            "_prefill",
            ["input_ids", "generation_config", "model_kwargs", "is_first_iteration"],
        ),
        (
            transformers.GenerationMixin,
            "_sample",
            [
                "input_ids",
                "logits_processor",
                "stopping_criteria",
                "generation_config",
                "synced_gpus",
                "streamer",
            ],
        ),
        (transformers.GenerationMixin, "_update_model_kwargs_for_generation", ["outputs"]),
        (
            transformers.GenerationMixin,
            "_assisted_decoding",
            ["input_ids", "logits_processor", "stopping_criteria", "generation_config"],
        ),
        (
            transformers.GenerationMixin,
            "_get_candidate_generator",
            [
                *("generation_config", "input_ids", "inputs_tensor", "logits_processor"),
                *("model_kwargs", "assistant_model"),
            ],
        ),
        (transformers.GenerationMixin, "_get_logits_processor", ["generation_config"]),
        (transformers.GenerationMixin, "_get_stopping_criteria", ["generation_config"]),
        (HfQuantizer, "_process_model_before_weight_loading", ["model"]),
        (
            transformers.GenerationMixin,
            "_prepare_cache_for_generation",
            ["generation_config", "model_kwargs", "generation_mode", "batch_size"],
        ),
    ],
)
def test_methods_that_we_override(owner, name, parameters):
    assert (
        list(inspect.signature(getattr(owner, name)).parameters)[1:][: len(parameters)]
        == parameters
    )


def test_attributes_that_we_read_with_a_default():
    model = tiny()
    assert internals.uses_attention_interface(model)
    assert not internals.has_own_adapters(model)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    assert internals.has_own_adapters(model)


def test_what_transformers_keeps_in_float32_or_does_not_save(tmp_path, monkeypatch):
    cls = transformers.LlamaForCausalLM
    monkeypatch.setattr(cls, "_keep_in_fp32_modules_strict", ["input_layernorm"])
    monkeypatch.setattr(cls, "_keys_to_ignore_on_save", ["model.norm.weight"])
    tiny().save_pretrained(tmp_path)
    model, report = cls.from_pretrained(tmp_path, dtype=torch.bfloat16, output_loading_info=True)
    assert internals.unsaved_keys(model) == list(report["missing_keys"]) == ["model.norm.weight"]
    assert internals.fp32_modules(model) == ["input_layernorm"]
    assert model.model.layers[0].input_layernorm.weight.dtype == torch.float32


def test_the_initializer_passes_over_what_is_marked():
    model = transformers.LlamaModel(tiny().config)
    model.marked, model.unmarked = nn.LayerNorm(2), nn.LayerNorm(2)
    model.marked.weight.zero_(), model.unmarked.weight.zero_()
    internals.mark_initialized(model.marked)
    model.initialize_weights()
    assert not model.marked.weight.any() and model.unmarked.weight.all()


def test_loading_fills_the_buffers_of_a_packed_module(tmp_path):
    stock = tiny("gemma", head_dim=16)
    stock.save_pretrained(tmp_path / "float")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "float", load_in_low_bit="sym_int8")
    model.save_low_bit(tmp_path / "packed")
    ids = ids_of(2, 5)
    expected = stock.get_input_embeddings()(ids)
    for each in (model, AutoModelForCausalLM.load_low_bit(tmp_path / "packed")):
        assert error(each.get_input_embeddings()(ids), expected) < 0.01


def test_a_modules_own_dicts():
    module = nn.Sequential(nn.BatchNorm1d(2))
    assert list(internals.children_of(module)) == ["0"]
    assert "weight" in internals.parameters_of(module[0])
    assert "running_mean" in internals.buffers_of(module[0])


def test_hooks_are_where_we_look():
    module, hooks = nn.Identity(), nn.modules.module
    module.register_forward_pre_hook(print), module.register_forward_hook(print)
    assert all(internals.forward_hooks_of(module))
    with hooks.register_module_forward_pre_hook(print), hooks.register_module_forward_hook(print):
        assert all(internals.global_forward_hooks())
    forward, hook = module.forward, AlignDevicesHook()
    assert internals.accelerate_hook_of(add_hook_to_module(module, hook)) == (hook, forward)


def test_what_is_being_recorded_is_known():
    model, seen = tiny(), []
    model.model.norm.register_forward_hook(lambda *_: seen.append(internals.recorded_outputs()))
    model(ids_of(1, 2))
    model(ids_of(1, 2), output_hidden_states=[1], output_attentions=True)
    assert seen == [set(), {"hidden_states", "attentions"}]


def test_capture_hooks_are_recognized():
    model = tiny()
    model(ids_of(1, 2), output_hidden_states=True)
    left = internals.forward_hooks_of(model.model.layers[0])[1].values()
    assert left and all(map(internals.is_capture_hook, left))


@pytest.mark.grad
def test_a_backward_pass_is_recognized():
    x, seen = torch.ones(1, requires_grad=True), [internals.is_in_backward()]
    x.register_hook(lambda _: seen.append(internals.is_in_backward()))
    x.sum().backward()
    assert seen == [False, True]


def test_the_attention_name():
    config = tiny().config
    internals.set_attention_name(config, "eager")
    assert internals.attention_name(config) == "eager"


def test_written_tensors():
    a, b, aten = torch.ones(1), torch.ones(1), torch.ops.aten
    assert [id(each) for each in internals.written_tensors(aten.add_.Tensor, (a, b), {})] == [id(a)]
    assert not list(internals.written_tensors(aten.add.Tensor, (a, b), {}))


def test_the_hook_of_gradient_checkpointing_is_recognized():
    model = tiny()
    model.enable_input_require_grads()
    left = internals.forward_hooks_of(model.get_input_embeddings())[1].values()
    assert left and all(map(internals.is_input_grad_hook, left))


def test_the_loading_report(tmp_path):
    reports = []

    class Reporting(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            internals.on_loading_report(self, reports.append)

    tiny(auto=transformers.AutoModel).save_pretrained(tmp_path)
    Reporting.from_pretrained(tmp_path)
    assert [set(each.missing_keys) for each in reports] == [{"lm_head.weight"}]


def test_the_keys_that_a_model_ignores():
    assert any("mtp" in pattern for pattern in internals.ignored_keys(tiny_model("qwen3_5_text")))


def test_the_unplaced_arguments():
    assert internals.unplaced_arguments(tiny())


def test_a_config_is_read_from_the_file_that_we_name(tmp_path):
    tiny().config.to_json_file(tmp_path / "other.json")
    (tmp_path / "model").mkdir()
    named = {internals.CONFIG_FILE_ARGUMENT: str(tmp_path / "other.json")}
    config = transformers.AutoConfig.from_pretrained(tmp_path / "model", **named)
    assert internals.from_config(transformers.LlamaModel, config).config.hidden_size == 96


def test_an_offload_hook_is_found_in_a_sequence():
    module, hook = nn.Linear(2, 2), AlignDevicesHook("cpu", offload=True)
    assert internals.offload_hook_of(add_hook_to_module(module, AlignDevicesHook())) is None
    assert internals.offload_hook_of(add_hook_to_module(module, hook, append=True)) is hook


def test_code_that_we_have_not_seen_keeps_sdpa(monkeypatch):
    def keeps_sdpa(model):
        return internals.attention_name(optimize_model(model, None).config) == "sdpa"

    class Remote(transformers.models.llama.modeling_llama.LlamaAttention):
        pass

    custom = tiny()
    custom.model.layers[1].self_attn.__class__ = Remote
    with pytest.warns(SlowPathWarning, match="custom"):
        assert keeps_sdpa(custom)
    monkeypatch.setattr("xpu_llm.patches.attention.transformers.__version__", "5.27.9")
    assert not keeps_sdpa(tiny("bitnet"))
    monkeypatch.setattr("xpu_llm.patches.attention.transformers.__version__", "5.28.0.dev0")
    assert keeps_sdpa(tiny("bitnet")) and not keeps_sdpa(tiny())


@pytest.mark.parametrize("kind", ["gemma4_text", "gemma4_unified_text", "minimax_m3_vl_text"])
def test_code_that_branches_on_the_name_keeps_sdpa(kind):
    model = optimize_model(tiny_model(kind), None)
    assert internals.attention_name(model.config) == "sdpa"
