"""Experts on the host, beside simulated devices. Nothing here runs on an Intel GPU."""

import copy
import pickle

import pytest
import torch

from census import tiny_model
from support import EXACT, ROUNDED, error, greedy, in_steps, needs_sycl
from support.batching import assert_as_alone, batched
from support.simulated_xpu import SimulatedXpu, needs_simulation
from xpu_llm import AutoModelForCausalLM, SlowPathWarning, explain, optimize_model
from xpu_llm.backends import split
from xpu_llm.backends.native import NativePlan
from xpu_llm.backends.ops import Linear
from xpu_llm.backends.torch_backend import TorchPlan
from xpu_llm.kv.memory import normal_bytes
from xpu_llm.mixins import extend
from xpu_llm.quant.host_experts import HostExperts, routed_experts

pytestmark = [needs_sycl, needs_simulation]
IDS = torch.randint(8, 80, (2, 12), generator=torch.Generator().manual_seed(0))
KINDS = {
    "qwen3_5_moe_text": {},
    "deepseek_v3": {},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
    | {"moe_intermediate_size": 32},
    "gpt_oss": {},
    "llama4_text": {},
    "flex_olmo": {},
    "nemotron_h": {"moe_latent_size": 32},
}


@pytest.fixture(autouse=True)
def xpu(monkeypatch):
    monkeypatch.setattr("accelerate.utils.modeling.is_xpu_available", lambda: True)
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 2)
    return SimulatedXpu(monkeypatch)


def loaded(stock, folder, hosted=slice(-2, None), place="cpu", **options):
    stock.save_pretrained(folder)
    places = {"": "xpu"} | dict.fromkeys(list(routed_experts(stock))[hosted], place)
    # Transformers' other loops over float experts need an op that only a real GPU has.
    options = {"device_map": places, "experts_implementation": "eager"} | options
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def places_of(model):
    """Of each layer's experts. All else must be on a GPU."""
    experts = routed_experts(model)
    on_host = {name for name, each in model.named_parameters() if each.is_cpu}
    assert {name.rpartition(".")[0] for name in on_host} <= experts.keys()
    kinds = ({each.device.type for each in module.parameters()} for module in experts.values())
    return [kind for (kind,) in kinds]


def stepped(model, device):
    return in_steps(model, IDS.to(device), [10, 1, 1]).cpu()


@pytest.mark.parametrize("kind", KINDS)
def test_both_tiers_give_the_stock_logits(kind, tmp_path, monkeypatch):
    stock = tiny_model(kind, **KINDS[kind])
    model, expected = loaded(stock, tmp_path, backend="torch"), stock(IDS).logits
    assert places_of(model)[-1] == "cpu" and explain(model).fused
    sent, copy_to_host = [], split.start_copy
    monkeypatch.setattr(split, "start_copy", lambda *args: sent.append(1) or copy_to_host(*args))
    assert error(stepped(model, "xpu"), expected) < EXACT
    with model.model.fusion.bypassed():
        assert error(stepped(model, "xpu"), expected) < EXACT
    assert len(sent) == 3 * places_of(model).count("cpu")


@pytest.mark.parametrize("backend", ["auto", "sycl"])
def test_the_kernels_give_the_logits_of_one_device(backend, tmp_path, runs):
    stock, options = optimize_model(tiny_model("qwen2_moe")), {"backend": backend}
    model, whole = (loaded(stock, tmp_path, part, **options) for part in (slice(1, 3), slice(0)))
    assert places_of(model) == ["xpu", "cpu", "cpu", "xpu"] and set(places_of(whole)) == {"xpu"}
    found, expected = explain(model), stepped(whole, "xpu")
    assert found.fused and (found.backend, found.weight_bytes) == (
        "sycl",
        explain(whole).weight_bytes,
    )
    assert "2 of 4 layers' experts run on the CPU" in str(found)
    runs.clear()
    assert error(stepped(model, "xpu"), expected) < ROUNDED
    assert [run.backend for run in runs] == 3 * [*2 * ["sycl", "sycl", "cpu"], "sycl"]
    runs.clear()
    with model.model.fusion.bypassed():
        assert error(stepped(model, "xpu"), expected) < ROUNDED
    assert runs.backends == {"sycl", "cpu"}
    ids = IDS.to("xpu")
    for way in ({}, {"num_beams": 2}):
        assert greedy(model, ids, 6, **way).tolist() == greedy(whole, ids, 6, **way).tolist()


def test_a_token_crosses_once_a_layer_and_encodes_nothing(tmp_path, xpu, monkeypatch):
    model, counts = loaded(optimize_model(tiny_model("qwen2_moe")), tmp_path), []
    encoded, encode = [], NativePlan._encode
    monkeypatch.setattr(NativePlan, "_encode", lambda *args: encoded.append(1) or encode(*args))
    for new_tokens in (4, 4, 9):
        xpu.reset(), encoded.clear()
        greedy(model, IDS[:1].to("xpu"), new_tokens, eos_token_id=None)
        counts.append((xpu.host_reads, len(encoded)))
    # For two layers, and for the token itself.
    assert counts[2] == (counts[1][0] + 5 * 3, counts[1][1])


@pytest.mark.parametrize("kind", ["qwen2_moe", "deepseek_v3"])
def test_the_shared_expert_is_queued_before_the_host_waits(kind, tmp_path, monkeypatch):
    stock, events = tiny_model(kind), []
    model = loaded(stock, tmp_path, slice(-1, None), backend="torch")
    run = TorchPlan.run

    def late_copy(target, source):
        def wait():
            target.copy_(source), events.append("wait")

        target.fill_(torch.nan), events.append("send")
        return wait

    def spy(plan, step, start=0, stop=None):
        written = {op.output.name for op in plan.ops[start:stop] if isinstance(op, Linear)}
        events.extend(written & {"shared expert"} if events[-1:] == ["send"] else ())
        run(plan, step, start, stop)

    monkeypatch.setattr(split, "start_copy", late_copy)
    monkeypatch.setattr(TorchPlan, "run", spy)
    options = {"eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    found, expected = greedy(model, IDS.to("xpu"), 3, **options), greedy(stock, IDS, 3, **options)
    assert error(torch.cat(found.logits).cpu(), torch.cat(expected.logits)) < EXACT
    assert events == 3 * ["send", "shared expert", "wait"]


def test_batching(tmp_path, runs):
    stock = tiny_model("qwen3_5_moe_text")
    model = loaded(stock, tmp_path, backend="torch")
    outputs = batched(model, [IDS[0].tolist() * 2, IDS[1, :3].tolist()])
    assert runs.fused and len(outputs) == 2
    assert_as_alone(outputs, stock)


def test_long_prompts_drafts_and_batches_on_the_cpu_kernels(runs):
    whole = optimize_model(
        tiny_model("qwen3_5_moe_text", max_position_embeddings=1024), kv_cache="int8"
    )
    model, ids = copy.deepcopy(whole), IDS[:1].repeat(1, 50)
    for module in routed_experts(model).values():
        extend(module, HostExperts)
    assert explain(model).fused
    runs.clear()
    step = model(ids[:, :1]).logits
    # Three parts for each layer, the last one, and two pauses for the 8-bit keys' profiles.
    assert [run.backend for run in runs] == ["cpu"] * (3 * 4 + 1 + 2)
    assert error(step, whole(ids[:, :1]).logits) < EXACT
    assert torch.equal(greedy(model, ids, prompt_lookup_num_tokens=3), greedy(whole, ids))
    prompts = [ids[0, :30].tolist(), IDS[1, :3].tolist()]
    found, expected = (
        [x.generated_tokens for x in batched(each, prompts)] for each in (model, whole)
    )
    assert found == expected


def test_calibration_sees_experts_on_the_host(tmp_path):
    stock, options = tiny_model("mixtral", num_hidden_layers=1), {"backend": "torch"}
    options["load_in_low_bit"] = {"experts": "sym_int4"}
    plain, fitted = (loaded(stock, tmp_path, calibration=each, **options) for each in (None, IDS))
    stacks = [each.model.layers[0].mlp.experts.gate_up_proj.packed for each in (plain, fitted)]
    assert places_of(fitted) == ["cpu"] and not torch.equal(*stacks)


def test_layers_fused_one_at_a_time(tmp_path, runs):
    stock = tiny_model("mixtral")
    model, mask = loaded(stock, tmp_path, backend="torch"), torch.ones(2, 1, 12, 12).bool()
    for _ in range(2):
        runs.clear()
        logits = model(IDS.to("xpu"), attention_mask=mask.to("xpu")).logits
    assert error(logits.cpu(), stock(IDS, attention_mask=mask).logits) < EXACT
    assert (len(runs.fused), len(runs)) == (4, 4 + 2 * 2)


def test_saving_copies_casts_and_moves(tmp_path):
    stock, options = tiny_model("gpt_oss"), {"load_in_low_bit": "fp8", "backend": "torch"}
    model = loaded(stock, tmp_path / "floats", **options)
    expected, places = stepped(model, "xpu"), places_of(model)
    model.save_low_bit(tmp_path / "saved")
    saved = AutoModelForCausalLM.load_low_bit(tmp_path / "saved", backend="torch")
    assert error(stepped(saved, "cpu"), expected) < EXACT
    mapped = loaded(saved, tmp_path / "again", place="disk", offload_folder=tmp_path, **options)
    assert "mapped from the disk" in str(explain(mapped))
    twins = copy.deepcopy(model.cpu()).to("xpu"), pickle.loads(pickle.dumps(model)).to("xpu")
    for each in (mapped, *twins, optimize_model(model.to("xpu"), "fp8", backend="torch")):
        assert places_of(each) == places and torch.equal(stepped(each, "xpu"), expected)
        assert explain(each).fused and "2 of 4 layers' experts" in str(explain(each))
    model.to("xpu:1", torch.bfloat16)
    assert places_of(model) == places and explain(model).fused
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}


def _memory_for(model, kept):
    """The least that holds the cache, and all weights but the experts after the `kept` layers'."""
    experts = list(routed_experts(model).values())[kept:]
    absent = sum(each.nbytes for module in experts for each in module.parameters())
    cache = normal_bytes(copy.deepcopy(model).to("meta"), model.config.max_position_embeddings)
    return explain(model).weight_bytes - absent + cache


@pytest.mark.parametrize(
    ("source", "kept", "less"),
    [("floats", 2, 0), ("floats", 2, 1), ("saved", 4, 0), ("saved", 4, 1), ("saved", 0, 1)],
)
def test_auto_keeps_as_many_experts_as_fit(source, kept, less, tmp_path, xpu):
    stock = tiny_model("qwen2_moe", max_position_embeddings=512)
    whole = optimize_model(copy.deepcopy(stock), "fp8", backend="torch")
    memory = {0: _memory_for(whole, kept) - less, "cpu": "1GB"}
    options = {"device_map": "auto", "max_memory": memory, "backend": "torch"}
    before = xpu.baseline()
    model = loaded(
        stock if source == "floats" else whole, tmp_path, load_in_low_bit="fp8", **options
    )
    assert xpu.baseline() - before < memory[0] and explain(model).fused
    kept = max(kept - less, 0)
    assert places_of(model) == ["xpu"] * kept + ["cpu"] * (4 - kept)
    assert error(stepped(model, "xpu"), stepped(whole, "cpu")) < ROUNDED


def test_auto_fills_two_cards_and_then_the_host_and_its_disk(tmp_path):
    stock = tiny_model("qwen2_moe", num_experts=32, max_position_embeddings=64)
    half, layer = _memory_for(stock, 2) // 2, _memory_for(stock, 1) - _memory_for(stock, 0)
    memory = {0: half + layer // 4, 1: half + layer // 4, "cpu": layer}
    options = {"device_map": "auto", "max_memory": memory, "offload_folder": tmp_path / "disk"}
    model = loaded(stock, tmp_path, backend="torch", **options)
    assert places_of(model).count("cpu") == 2 and explain(model).fused
    assert "2 weights are mapped" in str(explain(model))
    for card in (0, 1):
        own = (each for each in model.parameters() if each.device == torch.device("xpu", card))
        assert layer < sum(each.nbytes for each in own) < memory[card]
    assert error(stepped(model, "xpu"), stock(IDS).logits) < EXACT


def test_beside_a_layer_that_accelerate_offloads(tmp_path):
    stock = tiny_model("mixtral", num_hidden_layers=2)
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm"], "xpu:0")
    places |= {"model.rotary_emb": "xpu:0", "lm_head": "xpu:0", "model.layers.1": "cpu"}
    places |= dict.fromkeys(routed_experts(stock), "cpu")
    with pytest.warns(SlowPathWarning, match="offloaded"):
        model = loaded(stock, tmp_path, device_map=places, backend="torch")
    assert error(stepped(model, "xpu"), stock(IDS).logits) < EXACT
