"""Models on the XMX kernels, and the choice of them. The matrix instruction is emulated."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from support import (
    CACHE,
    ROUNDED,
    cache_of,
    emulated_xmx,
    error,
    greedy,
    ids_of,
    left_padded,
    needs_sycl,
    pair,
    tiny,
)
from support.op_cases import CPU, Pool, rows_step, segment_of
from support.simulated_xpu import SimulatedXpu, needs_simulation
from xpu_llm import SlowPathWarning, explain, optimize_model
from xpu_llm.backends import get_backend, ops, profiler
from xpu_llm.backends.step import KvTable, Step
from xpu_llm.backends.sycl import SyclBackend, prefill, self_test, tuning, workloads, xmx
from xpu_llm.backends.sycl.kernels import KernelPlan, KernelSet
from xpu_llm.backends.sycl.launcher import cpu_queue
from xpu_llm.patches import attention, building
from xpu_llm.quant import encoding

pytestmark = needs_sycl
GEMM, FLASH = "xmx16_gemm_sym_int4", "xmx16_attention_fp16_128"
# The relative error of a float16 model whose activations are never rounded to int8.
HALF = 5e-3
X, Y = ops.Buffer("x", 64), ops.Buffer("y", 48)
OP_CASES = emulated_xmx.cases_for(emulated_xmx.few_modules())


@pytest.fixture
def card(monkeypatch, tmp_path):
    """A new card with XMX. Its kernels pass untested, but for those in `tested`."""
    card, judge = SimpleNamespace(tested=set()), self_test.SelfTest._judge
    card.modules = dict(emulated_xmx.few_modules())
    emulated_xmx.emulate(monkeypatch, card.modules)
    monkeypatch.setattr(xmx, "lanes_of", lambda facts: 16)
    monkeypatch.setattr(self_test, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(
        self_test.SelfTest,
        "_judge",
        lambda self, name, formats: judge(self, name, formats) if name in card.tested else "passed",
    )
    get_backend.cache_clear(), attention._plan.cache_clear()
    yield card
    get_backend.cache_clear(), attention._plan.cache_clear()


@pytest.fixture
def xpu(card, monkeypatch):
    """That card, where XMX wins every timing."""
    kernels_for = xmx.kernels_for

    def emulated_ones(*arguments):
        """The head's format is not among them."""
        return [name for name in kernels_for(*arguments) if f"{name}.spv" in card.modules]

    monkeypatch.setattr(xmx, "kernels_for", emulated_ones)
    monkeypatch.setattr(tuning.Tuning, "_time_both", lambda *_: (1, 2))
    return SimulatedXpu(monkeypatch)


@pytest.fixture
def clock(card, monkeypatch):
    """Time passes only as work is submitted, by the `seconds` of its path. Nothing runs."""
    clock = SimpleNamespace(now=0, paths=[], seconds={"xmx": 2, "gemv": 2, "onednn": 2})

    def spend(path):
        clock.paths.append(path)
        if isinstance(seconds := clock.seconds[path], Exception):
            raise seconds
        clock.now += seconds

    monkeypatch.setattr(workloads, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(tuning, "_TIMED_BYTES", 1 << 16)
    monkeypatch.setattr(prefill, "run", lambda *_: spend("onednn"))
    monkeypatch.setattr(
        KernelPlan, "_launch", lambda plan, *_: spend("xmx" if plan.lanes else "gemv")
    )
    return clock


def problem(kind, size, format="sym_int4"):
    if kind == "linear":
        op = ops.Linear((segment_of(format, Y.width, X.width),), X, Y)
        return op, rows_step(size, {}, dtype=torch.float16)
    if kind == "experts":
        one = segment_of(format, Y.width // 2, X.width)
        op = ops.ExpertLinear(
            replace(one, data=torch.stack([one.data] * 4)), X, ops.Buffer("r", 4), Y
        )
        return op, rows_step(size, {}, dtype=torch.float16)
    heads = ops.Heads(2, 1, 32)
    pool = Pool(torch.float16, heads, [size[0]], [size[1]])
    op = ops.Attention(X, ops.Buffer("out", X.width), heads, 0, 1.0)
    return op, Step(pool.batch, {}, KvTable([pool.pages]), dtype=torch.float16)


def run(backend, op, step):
    plan = backend.plan([op])
    step.buffers = plan.allocate(step.batch.tokens, {})
    plan.run(step)


@pytest.mark.parametrize("name", OP_CASES)
def test_op_cases(name, card):
    kernels, (case, names) = emulated_xmx.XmxOnly(cpu_queue), OP_CASES[name]
    kernels.sub_groups = 4 if len(name) % 2 else 4096
    case(emulated_xmx.machine_for(kernels.plan, names))
    assert kernels.launches and set(names) <= kernels.loaded


@pytest.mark.parametrize(
    ("has_xmx", "has_sub_group_8", "lanes"),
    [(1, 1, 8), (1, 0, 16), (0, 1, 0), (0, 0, 0)],
    ids=["alchemist", "battlemage", "meteor_lake", "unknown"],
)
def test_the_form_follows_the_card(has_xmx, has_sub_group_8, lanes):
    assert xmx.lanes_of({"has_xmx": has_xmx, "has_sub_group_8": has_sub_group_8}) == lanes


def test_a_processor_has_no_xmx():
    assert get_backend("sycl", CPU).tuning.lanes == 0


@pytest.mark.parametrize("xmx_wins", [True, False])
@pytest.mark.parametrize(
    ("kind", "size", "usual"),
    [
        ("linear", 3, "gemv"),
        ("linear", 100, "onednn"),
        ("experts", 5, "gemv"),
        ("experts", 100, "onednn"),
        ("attention", (1, 2000), "gemv"),
        ("attention", (40, 40), "onednn"),
    ],
)
def test_the_faster_path_is_chosen_and_remembered(kind, size, usual, xmx_wins, clock):
    clock.seconds["xmx"], winner = (1, "xmx") if xmx_wins else (3, usual)
    run(SyclBackend(CPU), *problem(kind, size))
    assert set(clock.paths[:-1]) == {"xmx", usual} and clock.paths[-1] == winner
    clock.seconds["xmx"], clock.paths = 4 - clock.seconds["xmx"], []
    run(SyclBackend(CPU), *problem(kind, size))
    assert clock.paths == [winner]


@pytest.mark.parametrize(
    ("kind", "size"), [("linear", 100), ("experts", 100), ("attention", (40, 40))]
)
def test_both_paths_run_the_timed_problems(kind, size, card, monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "_TIMED_BYTES", 1 << 16)
    monkeypatch.setattr(workloads, "_WIDTH", 256)
    monkeypatch.setattr(workloads, "_SECONDS", 0)
    backend, (op, step) = SyclBackend(CPU), problem(kind, size)
    backend.plan([op])
    winner = "xmx" if backend.tuning.prefers_xmx(op, step) else "usual"
    assert [path.read_text() for path in tmp_path.glob(f"verdicts/*-{kind}-*")] == [winner]
    assert backend.kernels.loaded & {GEMM, FLASH}


def test_each_size_has_a_choice_of_its_own(clock):
    plan, chosen = SyclBackend(CPU).plan([problem("linear", 1)[0]]), []
    for tokens, clock.seconds["xmx"] in [(2, 3), (20, 1), (4, 1), (32, 3)]:
        plan.run(rows_step(tokens, plan.allocate(tokens, {})))
        chosen.append(clock.paths[-1])
    assert chosen == ["gemv", "xmx", "gemv", "xmx"]


def test_a_damaged_choice_or_a_lack_of_memory_is_timed_again(clock, tmp_path):
    clock.seconds["onednn"] = torch.OutOfMemoryError()
    run(SyclBackend(CPU), *problem("linear", 100))
    assert clock.paths[-1] == "xmx"
    for clock.seconds["onednn"], winner in [(1, "onednn"), (3, "xmx")]:
        run(SyclBackend(CPU), *problem("linear", 100))
        assert clock.paths[-1] == winner
        next(tmp_path.glob("verdicts/*-linear-*")).write_bytes(b"\xffxm")


def test_what_xmx_cannot_serve_is_never_timed(clock):
    plain, prompt = problem("attention", (40, 40))
    for op, step, path in [
        (*problem("linear", 1), "gemv"),
        (*problem("linear", 100, "fp32"), "onednn"),
        (*problem("attention", (1, 500)), "gemv"),
        (replace(plain, slopes=torch.ones(2)), prompt, "onednn"),
        (plain, replace(prompt, mask=torch.ones(1, 40, 40, dtype=torch.bool)), "onednn"),
        (plain, replace(prompt, dtype=torch.float32), "onednn"),
    ]:
        clock.paths.clear()
        run(SyclBackend(CPU), op, step)
        assert clock.paths == [path]


@needs_simulation
def test_a_prefill_chunk_is_one_call_of_ten_launches_a_layer(card, xpu, monkeypatch):
    card.tested = {GEMM, FLASH, "xmx16_stage"}
    ours, stock = pair(tiny(num_hidden_layers=3), "sym_int4")
    ours, (ids, mask) = ours.half().to("xpu"), left_padded([100, 71])
    ours.model(ids.to("xpu"), mask.to("xpu"))
    monkeypatch.setattr(kernels := xpu.kernels(), "sub_groups", 4096)
    before = kernels.launches
    xpu.reset()
    states = ours.model(ids.to("xpu"), mask.to("xpu"))[0]
    assert xpu.launcher_calls == ["run"] and card.tested <= kernels.loaded
    # Beside the layers: the embedding, the rope table and the last norm.
    assert kernels.launches - before == 3 * 10 + 3
    assert error(states.cpu()[mask > 0], stock.model(ids, mask)[0][mask > 0]) < HALF


@needs_simulation
def test_a_mixture_prefills_in_one_call(xpu):
    sizes = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
    ours, stock = pair(tiny("qwen3_moe", head_dim=16, **sizes).half(), "sym_int4")
    ours.config._experts_implementation = stock.config._experts_implementation = "eager"
    ids = ids_of(1, 80)
    ours.to("xpu").model(ids.to("xpu"))
    xpu.reset()
    states = ours.model(ids.to("xpu"))[0]
    assert xpu.launcher_calls == ["run"] and "xmx16_sort" in xpu.kernels().loaded
    assert error(states.cpu(), stock.float().model(ids)[0]) < HALF


@needs_simulation
def test_a_long_context_decodes_on_xmx(xpu, monkeypatch):
    for module in ("tuning", "routing"):
        monkeypatch.setattr(f"xpu_llm.backends.sycl.{module}.LONG_CONTEXT", 8)
    ours, stock = pair(tiny(), "sym_int4")
    ours, ids = ours.half().to("xpu"), ids_of(2, 5)
    options = {"output_logits": True, "return_dict_in_generate": True}
    ours(ids.to("xpu"))
    assert FLASH not in xpu.kernels().loaded
    output = greedy(ours, ids.to("xpu"), 6, **options)
    expected = stock(output.sequences.cpu()).logits[:, 4:-1]
    assert FLASH in xpu.kernels().loaded
    assert error(torch.stack(output.logits, 1).cpu(), expected) < ROUNDED


@needs_simulation
def test_split_decode_on_xmx_takes_six_launches_a_layer(xpu, monkeypatch):
    for module in ("tuning", "routing"):
        monkeypatch.setattr(f"xpu_llm.backends.sycl.{module}.LONG_CONTEXT", 8)
    ours, stock = pair(tiny(num_hidden_layers=3), "sym_int4")
    ours, ids = ours.half().to("xpu"), ids_of(1, 140)
    cache = cache_of(ours.model(ids[:, :-2].to("xpu")))
    monkeypatch.setattr(kernels := xpu.kernels(), "sub_groups", 4096)
    for place in (138, 139):
        before = kernels.launches
        states = ours.model(ids[:, place, None].to("xpu"), **{CACHE: cache})[0]
        assert error(states.cpu(), stock.model(ids)[0][:, place, None]) < ROUNDED
    assert kernels.launches - before == 3 * 6 + 3
    assert not any(name.startswith("rope_attention") for name in kernels.loaded)


def test_each_op_keeps_its_kernels_under_the_profiler(card, monkeypatch):
    """That launches the ops one at a time."""
    kernels, z, asked = SyclBackend(CPU).kernels, ops.Buffer("z", 64), []
    monkeypatch.setattr(kernels, "_submit", lambda *arguments: asked.append(arguments[-1][0]))
    op_list = [ops.Gate(z, X, "relu"), problem("linear", 1)[0]]
    plan = KernelPlan(op_list, kernels).on_xmx(bytes([0, 16]))
    monkeypatch.setattr(profiler, "current", profiler.Profile())
    plan.run(rows_step(3, plan.allocate(3, {})))
    assert asked == [0, 16]


@needs_simulation
def test_a_wrong_operand_layout_drops_only_that_kernel(card, xpu):
    card.tested = {GEMM}
    card.modules[f"{GEMM}.spv"] = emulated_xmx.with_wrong_layout(card.modules[f"{GEMM}.spv"])
    model, ids = tiny().half(), ids_of(1, 70)
    expected = pair(model, "sym_int4")[1].float()(ids).logits
    with pytest.warns(SlowPathWarning, match=f"{GEMM} gives wrong results") as warnings:
        ours = optimize_model(model.to("xpu"), "sym_int4", backend="sycl")
        for tokens in (70, 3):
            logits = ours(ids[:, :tokens].to("xpu")).logits
            assert error(logits.cpu(), expected[:, :tokens]) < ROUNDED
    loaded = get_backend("sycl", torch.device("xpu:0")).kernels.loaded
    assert len(warnings) == 1 and explain(ours).backend == "sycl"
    assert FLASH in loaded and GEMM not in loaded


@needs_simulation
def test_a_chunk_of_an_8b_llama_at_32k_takes_under_300_mb(xpu, monkeypatch):
    """The launcher lays out each call's launches and scratch memory, but submits nothing."""
    names = set()

    def lay_out(kernels, function, *arguments):
        empty = kernels.launcher.create("open", kernels.queue())
        names.update(kernels.launcher.call(function, empty, kernels.queue(), *arguments))

    monkeypatch.setattr(KernelSet, "_submit", lay_out)
    monkeypatch.setattr(encoding, "fill", lambda *_: None)
    outputs = BaseModelOutputWithPast, CausalLMOutputWithPast
    monkeypatch.setattr(building, "check_decoder", lambda *_: outputs)
    # Every layer works in the same buffers.
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=256, max_position_embeddings=32768, **sizes)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).half().eval()
    model.to_empty(device="cpu").model.rotary_emb.inv_freq.zero_()
    model, ids = optimize_model(model, "sym_int4").to("xpu"), ids_of(1, 32768).to("xpu")
    cache = cache_of(model(ids, logits_to_keep=1))
    cache.crop(-512)
    names.clear()
    before = xpu.baseline()
    model(ids[:, -512:], logits_to_keep=1, **{CACHE: cache})
    assert 50e6 < xpu.peak_bytes - before < 300e6 and cache.get_seq_length() == 32768
    assert {GEMM, FLASH} <= names and not any(name.startswith("attention") for name in names)
