"""`optimize_model` and `explain`: options, bad input, and what people then do to a model."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import transformers

from support import greedy, ids_of, same_tensors, tiny
from xpu_llm import BackendUnavailableError, SlowPathWarning, explain, optimize_model
from xpu_llm.backends import get_backend
from xpu_llm.backends.sycl import launcher, runtime
from xpu_llm.patches import building
from xpu_llm.quant import PackedWeight

IDS = ids_of(1, 6)


def snapshot(model):
    return repr(model), repr(model.config), [type(module) for module in model.modules()]


@pytest.fixture
def untouched():
    """A model, which must still be a stock one when the test ends."""
    model = tiny()
    before, state, logits = snapshot(model), copy.deepcopy(model.state_dict()), model(IDS).logits
    yield model
    assert snapshot(model) == before and same_tensors(model.state_dict(), state)
    assert torch.equal(model(IDS).logits, logits) and explain(model).backend is None


def test_it_stays_the_same_transformers_model():
    model = tiny()
    signature = inspect.signature(model.forward)
    assert optimize_model(model) is model
    assert isinstance(model, transformers.LlamaForCausalLM)
    assert type(model).__name__ == "LlamaForCausalLM"
    assert inspect.signature(model.forward) == signature


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"low_bit": "int3"}, "'int3'.*sym_int4.*sym_int8"),
        ({"low_bit": True}, "sym_int4"),
        ({"kv_cache": "tiny"}, "'tiny'.*auto, normal, fp8"),
        ({"backend": "cuda"}, "'cuda'.*auto, cpu, sycl, torch"),
        ({"kv_cache": "fp8", "optimize_llm": False}, "needs optimize_llm=True"),
    ],
)
def test_bad_options_list_the_good_ones(untouched, options, message):
    with pytest.raises(ValueError, match=message):
        optimize_model(untouched, **options)


def test_a_name_instead_of_a_model():
    with pytest.raises(TypeError, match="from_pretrained"):
        optimize_model("gpt2")


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e9])
def test_a_weight_that_cannot_be_stored_is_named(untouched, value):
    weight = untouched.model.layers[1].mlp.down_proj.weight
    good, weight[3, 4] = weight[3, 4].clone(), value
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp\.down_proj\.weight holds"):
        optimize_model(untouched)
    weight[3, 4] = good


def test_an_interrupt_at_the_last_step_undoes_everything(untouched, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(building, "check_decoder", interrupt)
    with pytest.raises(KeyboardInterrupt):
        optimize_model(untouched)


def test_a_named_backend_that_cannot_run_says_what_to_install(untouched, monkeypatch):
    monkeypatch.setattr(runtime, "_wheel_root", lambda: None)
    monkeypatch.delenv("CMPLR_ROOT", raising=False)
    monkeypatch.delenv("XPU_LLM_SYCL_ROOT", raising=False)
    get_backend.cache_clear(), launcher.get_launcher.cache_clear()
    with pytest.raises(BackendUnavailableError, match="pip install intel-sycl-rt"):
        optimize_model(untouched, backend="sycl")


def test_auto_warns_on_a_device_without_kernels():
    with pytest.warns(SlowPathWarning, match="no kernels for mps"):
        assert get_backend("auto", torch.device("mps")).name == "torch"
    with pytest.raises(BackendUnavailableError, match="cannot run tensors on mps"):
        get_backend("cpu", torch.device("mps"))


def test_a_model_that_shares_its_config_is_left_alone(untouched):
    greedy(optimize_model(type(untouched)(untouched.config).eval(), kv_cache="fp8"), IDS)


@pytest.mark.parametrize(
    ("names", "kept"),
    [
        (["mlp.gate"], set()),
        (["mlp.gate_proj"], {"model.layers.0.mlp.gate_proj", "model.layers.1.mlp.gate_proj"}),
        ("lm_head", {"lm_head"}),
        (["layers.1.*.o_proj"], {"model.layers.1.self_attn.o_proj"}),
    ],
)
def test_modules_to_not_convert_matches_whole_names(names, kept):
    model = optimize_model(tiny(), modules_to_not_convert=names)
    linears = {name: m for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    assert {name for name, m in linears.items() if not isinstance(m.weight, PackedWeight)} == kept
    assert explain(model).fused
    assert any(("no module is called" in note) != bool(kept) for note in explain(model).notes)


def test_a_tied_head_stays_tied_and_has_eight_bits():
    model = optimize_model(tiny(tie_word_embeddings=True))
    logits = model(IDS).logits
    model.tie_weights()
    model.to(torch.float64).float()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.matrix.format.name == "sym_int8"
    assert torch.equal(model(IDS).logits, logits)


def test_optimizing_twice_changes_options_but_not_weights(runs):
    model = optimize_model(tiny())
    state = copy.deepcopy(model.state_dict())
    optimize_model(model, kv_cache="fp8", backend="torch")
    runs.clear()
    model(IDS)
    assert set(runs.fused) == {"torch"} and explain(model).kv_cache == "fp8"
    with pytest.raises(ValueError, match="already auto"):
        optimize_model(model, "sym_int8")
    assert same_tensors(model.state_dict(), state)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_outlives_the_original(duplicate, runs):
    model = optimize_model(tiny(tie_word_embeddings=True))
    expected = model(IDS).logits
    twin = duplicate(model)
    for tensor in model.state_dict().values():
        tensor.zero_()
    del model
    twin(IDS)
    runs.clear()
    assert torch.equal(twin(IDS).logits, expected) and runs.fused == ["cpu"]
    assert twin.lm_head.weight is twin.model.embed_tokens.weight


@pytest.mark.parametrize("optimize_llm", [True, False])
def test_weights_that_move_to_shared_memory(optimize_llm, backend):
    """Sending a tensor to another process does this, and frees its old memory."""
    model = optimize_model(tiny(), optimize_llm=optimize_llm, backend=backend)
    expected = model(IDS).logits
    for tensor in model.state_dict().values():
        tensor.share_memory_()
    assert torch.equal(model(IDS).logits, expected)
    model.state_dict()["lm_head.weight"].zero_()
    assert not model(IDS).logits.any()


def test_deleting_a_model_frees_its_weights_at_once():
    model = optimize_model(tiny())
    model(IDS)
    packed = weakref.ref(model.model.layers[0].self_attn.q_proj.weight.packed)
    gc.collect()
    gc.disable()
    try:
        del model
        assert packed() is None
    finally:
        gc.enable()


_MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


@pytest.mark.parametrize("optimizing", _MODES)
@pytest.mark.parametrize("running", _MODES)
def test_every_grad_mode(optimizing, running, runs):
    expected, model = greedy(optimize_model(tiny()), IDS), tiny()
    with optimizing():
        optimize_model(model)
    runs.clear()
    with running():
        assert torch.equal(greedy(model, IDS), expected)
    assert runs.fused == ["cpu"] * 12


def test_casts_keep_the_model_fused_and_its_rope_exact():
    model = optimize_model(tiny())
    frequencies = model.model.rotary_emb.inv_freq.clone()
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        assert model.to(dtype).dtype == model(IDS).logits.dtype == dtype
        assert explain(model).fused
    assert torch.equal(model.model.rotary_emb.inv_freq, frequencies)


def test_explain(backend):
    model = optimize_model(tiny(), "SYM_INT8", kv_cache="fp8", backend=backend)
    told = explain(model)
    assert (told.backend, told.fused, told.notes) == (backend, True, [])
    assert (told.low_bit, told.kv_cache) == ("sym_int8", "fp8")
    stored = model.state_dict(keep_vars=True).values()
    assert told.weight_bytes == sum(tensor.nbytes for tensor in stored)
    assert "sym_int8" in str(told) and "<td" in told._repr_html_()
    assert "not among the fused families" in str(explain(optimize_model(tiny("biogpt"))))
