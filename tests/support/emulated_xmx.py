"""Runs the XMX kernels on the OpenCL CPU device, with their matrix instruction emulated."""

import struct
from functools import cache, partial

import torch

import build_spirv
from support import op_cases
from support.op_cases import CASES, CPU, Machine
from xpu_llm.backends.ops import Heads
from xpu_llm.backends.sycl import kernels, self_test, xmx
from xpu_llm.backends.sycl.kernels import KernelPlan, KernelSet
from xpu_llm.backends.sycl.launcher import get_launcher

_OP_EXTRACT_DYNAMIC, _OP_SHIFT, _OP_AND = 77, 194, 199


@cache
def few_modules():
    return build_spirv.read_modules(build_spirv.EMULATED)


def emulate(monkeypatch, modules):
    shipped = kernels.spirv_of

    def spirv_of(name):
        return modules[f"{name}.spv"] if xmx.form_of(name) else shipped(name)

    for module in (kernels, self_test):
        monkeypatch.setattr(module, "spirv_of", spirv_of)


class XmxOnly(KernelSet):
    """Refuses the kernels that an op would fall back to, and poisons the scratch memory."""

    def __init__(self, queue):
        super().__init__(get_launcher(), CPU, queue, 0)

    def plan(self, ops):
        return KernelPlan(ops, self)

    def load(self, name):
        assert xmx.form_of(name) or name == "reduce_splits", f"{name} was asked for"
        super().load(name)

    def new_workspace(self, floats):
        return super().new_workspace(floats).fill_(torch.nan)


def machine_for(make_kernel_plan, names):
    def make_plan(ops):
        plan = make_kernel_plan(ops)
        plan.use_xmx(bytes([xmx.form_of(names[0])]))
        return plan

    in_bf16 = any("bf16" in name or ("attention" in name and "fp16" not in name) for name in names)
    step = torch.finfo(torch.bfloat16 if in_bf16 else torch.float16).eps
    # The reference rounds a linear's input too, though at a tie perhaps the other way. It rounds
    # nothing in attention, where the kernel rounds queries and weights.
    return Machine(make_plan, lambda tokens: "to 16 bits", step * (1 + ("attention" in names[0])))


def _more_cases():
    """Sizes at the edges of these kernels' own tiles."""
    for format in [name for name in op_cases.ALL_FORMATS if name != "fp32"]:
        case = partial(op_cases.linear, formats=[format], width=320)
        for tokens in (24, 25, 64, 97):
            yield partial(case, rows=[530], tokens=tokens, norm="rms", combine="add")
        for tokens in (7, 50):
            options = {"gated": True, "activation": "silu", "extras": ["scaled", "permuted"]}
            yield partial(case, rows=[150, 150], tokens=tokens, dtype=torch.float16, **options)
        for size in (1e-20, 1e20):
            yield partial(case, rows=[70, 3, 65], tokens=9, size=size)
        yield partial(
            op_cases.expert_linear,
            format=format,
            rows=70,
            width=96,
            tokens=45,
            shared_input=False,
            extras=["biased", "scaled"],
        )
    yield partial(
        op_cases.linear, formats=["bf16", "q6_k", "fp16"], rows=[33, 16, 5], width=96, tokens=11
    )
    for dtype in op_cases.CACHE_DTYPES:
        case = partial(op_cases.attention, dtype=dtype, profiled=dtype in op_cases.LARGEST_CODE)
        for heads in (Heads(4, 2, 96), Heads(4, 2, 256), Heads(3, 1, 144)):
            packed = {"counts": [1, 0, 40, 3], "lengths": [300, 5, 170, 77], "page_size": 24}
            yield partial(case, heads=heads, window=150, mask="holes", **packed)
            for count in (1, 30):
                bent = {"bends": ["softcap", "sinks"], "mask": "left", "first": 10}
                yield partial(case, heads=heads, counts=[count] * 2, lengths=[400] * 2, **bent)


def kernels_of(case, lanes):
    """The XMX kernels that multiply in a case, or none if it is not for them."""
    options = case.keywords
    if case.func is op_cases.attention:
        dim, dtype = options["heads"].dim, options["dtype"]
        uses_positions = "blocks" in options or "slopes" in options.get("bends", ())
        hides_by_query = options.get("mask") == "each" and max(options["counts"]) > 1
        if dim % 16 or dim > 256 or dtype == torch.float32 or uses_positions or hides_by_query:
            return []
        cache_name = next(name for name, each in xmx.CACHE_DTYPES.items() if each == dtype)
        return [f"xmx{lanes}_attention_{cache_name}_{128 if dim <= 128 else 256}"]
    formats = options.get("formats", [options.get("format")])
    if formats == [None] or case.func is op_cases.embed or "fp32" in formats:
        return []
    is_odd = options.get("width", 1) % 32 or "transposed" in options.get("extras", ())
    if is_odd and {"fp16", "bf16"} & set(formats):
        return []
    return [f"xmx{lanes}_gemm_{format}" for format in formats]


def cases_for(modules):
    """Each case, in each form whose kernels are among `modules`, with their names."""
    cases = CASES | {op_cases.name_of(case): case for case in _more_cases()}
    return {
        f"{lanes}-{name}": (case, names)
        for lanes in (8, 16)
        for name, case in cases.items()
        if (names := kernels_of(case, lanes)) and all(f"{each}.spv" in modules for each in names)
    }


def with_wrong_layout(module):
    """The same kernel, on a card whose instruction takes the pairs of a B operand in other places.

    The emulation picks pair `k >> 1` with the only dynamic index into a vector of integers.
    """
    words, starts, at = list(struct.unpack(f"<{len(module) // 4}I", module)), [], 5
    while at < len(words):
        starts.append(at)
        at += words[at] >> 16
    indices = {words[at + 4] for at in starts if words[at] & 0xFFFF == _OP_EXTRACT_DYNAMIC}
    shifts = [at for at in starts if words[at] & 0xFFFF == _OP_SHIFT and words[at + 2] in indices]
    assert shifts
    for at in shifts:
        words[at] += _OP_AND - _OP_SHIFT
    return struct.pack(f"<{len(words)}I", *words)
