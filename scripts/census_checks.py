"""Compares an optimized tiny model with the stock one."""

import copy
import inspect
import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import torch
from transformers import Cache

from census_models import tiny_model
from census_sizes import VOCABULARY
from xpu_llm import SlowPathWarning, explain, optimize_model
from xpu_llm.backends.cpu import CpuPlan
from xpu_llm.backends.ops import CausalConv, LatentAppend, RopeAppend
from xpu_llm.backends.torch_backend import TorchPlan
from xpu_llm.quant.convert import packed_weights
from xpu_llm.quant.mixtures import unknown_stacks
from xpu_llm.quant.stack import ExpertStack
from xpu_llm.runtime import runner

FUSED, PARTLY_FUSED, MODULE, NO_STOCK = TIERS = (
    "Fused",
    "Partly fused",
    "Eager path",
    "Does not run in stock at tiny size",
)
# Errors in logits, relative to the largest. The first two bound every token. The others bound a
# typical token, since rounding may flip a token's choice of experts.
FLOAT, EXACT, ROUNDED, FP8 = 2e-3, 1e-4, 0.05, 0.06
# Some random models amplify any rounding. Those may differ by this many times what the same
# rounding does to the stock model, up to a limit that an unrelated model would exceed.
TIMES_STOCK, UNRELATED = 2, 0.4
# The most that a sym_int4 model may keep of its float32 size. XLNet's attention has no linears.
SHRUNK = 0.7

PROMPT, STEPS, LONG = 9, 3, 210
PADDING = (3, 0, 1, 0)
# These let padding reach real tokens, and Transformers' eager and SDPA attention leave different
# values in the padding. They are compared with stock's default, SDPA.
_LEAK_PADDING = ("blt", "recurrent_gemma")
_CACHES = ("cache", "past_key_values", "cache_params")


@dataclass
class Result:
    tier: str
    faults: list[str] = field(default_factory=list)
    stock_error: str = ""


def _inputs():
    generator = torch.Generator().manual_seed(0)
    # Special tokens lie below and above these.
    ids = torch.randint(8, VOCABULARY // 2, (len(PADDING), PROMPT + STEPS), generator=generator)
    return ids, (torch.arange(PROMPT + STEPS) >= torch.tensor(PADDING)[:, None]).long()


def stepped_logits(model):
    """[token, vocabulary] of a left-padded prefill and cached steps, without the padding."""
    ids, mask = _inputs()
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    has_positions = "position_ids" in inspect.signature(model.forward).parameters
    parts, past = [], {}
    for end in range(PROMPT, PROMPT + STEPS + 1):
        new = slice(end - 1 if past else 0, end)
        call = {"position_ids": positions[:, new]} if has_positions else {}
        output = model(
            input_ids=ids[:, new], attention_mask=mask[:, :end], use_cache=True, **call, **past
        )
        name = next((name for name in _CACHES if name in output.keys()), None)  # noqa: SIM118
        past = {name: output[name]} if name else {}
        parts.append(output.logits[:, -1:] if parts else output.logits)
    return torch.cat(parts, 1)[mask.bool()]


def _generate(model, **options):
    ids, mask = (each[:, :PROMPT] for each in _inputs())
    fixed = {"max_new_tokens": STEPS, "do_sample": False, "num_beams": 1, "pad_token_id": 0}
    return model.generate(input_ids=ids, attention_mask=mask, **fixed, **options)


def _generated(model):
    output = _generate(model, return_dict_in_generate=True, output_logits=True)
    return output.sequences, torch.cat(output.logits)


def token_errors(actual, expected):
    """Each token's largest error, relative to the largest logit. Masked logits must agree."""
    assert actual.shape == expected.shape, f"the logits are {list(actual.shape)}"
    is_masked = expected < -1e30
    assert torch.equal(actual < -1e30, is_masked), "other logits are masked"
    actual, expected = (each.double().masked_fill(is_masked, 0) for each in (actual, expected))
    return ((actual - expected).abs().amax(-1) / expected.abs().max()).nan_to_num(torch.inf)


def _within(error, bound, what):
    assert error < bound, f"{what} differ by {float(error):.1e}, and {bound:g} is allowed"


def _typical(errors):
    """The lower quartile of the prefill or of the steps, whichever is worse.

    A flipped choice of experts or keys also reaches the tokens after it, so it can move a median.
    A fault in the rounded path moves every token of one of the two.
    """
    mask = _inputs()[1].bool()
    is_step = (torch.arange(PROMPT + STEPS) >= PROMPT).expand_as(mask)[mask]
    return max(errors[is_step].quantile(0.25), errors[~is_step].quantile(0.25))


def _within_rounding(actual, stock, expected, bound, rounding, what):
    errors = token_errors(actual, expected)
    assert errors.isfinite().all(), f"{what} are not finite"
    if _typical(errors) >= bound:
        # Whether a choice flips is chance, so the stock model gets several slightly other grids.
        for share in (1, 0.97, 0.94, 0.91):
            with rounding(share):
                noise = _typical(token_errors(stepped_logits(stock), expected))
            bound = min(max(bound, TIMES_STOCK * float(noise)), UNRELATED)
    _within(_typical(errors), bound, what)


def _rounded(x, largest, to_codes):
    scale = x.abs().amax(-1, keepdim=True).clamp_min(1e-30) / largest
    return to_codes(x / scale) * scale


def _rounding_the_cache(share):
    def fp8(x):
        return (
            _rounded(x, 448 * share, lambda x: x.to(torch.float8_e4m3fn).float())
            if x.numel()
            else x
        )

    def update(cache, keys, values, *args, stock=Cache.update, **kwargs):
        return stock(cache, fp8(keys), fp8(values), *args, **kwargs)

    return mock.patch.object(Cache, "update", update)


@contextmanager
def _rounding_inputs(stock, weight_names, share):
    def int8(module, args):
        if not args or not args[0].is_floating_point():
            return None
        blocks = [_rounded(block, 127 * share, torch.round) for block in args[0].split(32, -1)]
        return torch.cat(blocks, -1), *args[1:]

    with ExitStack() as hooks:
        for path in {name.rpartition(".")[0] for name in weight_names}:
            hooks.enter_context(stock.get_submodule(path).register_forward_pre_hook(int8))
        yield


def tier_of(model):
    explanation = explain(model)
    if explanation.fused:
        return FUSED
    return PARTLY_FUSED if getattr(explanation, "fused_layers", 0) > 0 else MODULE


@contextmanager
def _on_its_tier(model):
    """A model that says it is fused has to run a plan of whole layers for each call."""
    tier, plans = tier_of(model), []

    def spy(cls, name):
        stock = getattr(cls, name)

        def run(plan, *args):
            plans.append(plan)
            return stock(plan, *args)

        return mock.patch.object(cls, name, run)

    whole = AssertionError("a forward dequantized a whole stack of experts")
    with (
        spy(CpuPlan, "_launch"),
        spy(TorchPlan, "run"),
        mock.patch.object(ExpertStack, "decode", side_effect=whole),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error" if tier == FUSED else "ignore", SlowPathWarning)
        yield
    fused = sum(
        any(isinstance(op, RopeAppend | LatentAppend | CausalConv) for op in plan.ops)
        for plan in plans
    )
    assert tier == MODULE or fused >= STEPS, f"it is reported as {tier.lower()}, but no plan ran"


def _check_floats(ours, expected, generated):
    with _on_its_tier(ours):
        _within(token_errors(stepped_logits(ours), expected).max(), FLOAT, "logits")
    with _on_its_tier(ours):
        assert torch.equal(_generate(ours), generated[0]), "generate gives other tokens"
    _within(token_errors(_generated(ours)[1], generated[1]).max(), FLOAT, "generate's logits")


def _check_long(ours, stock):
    """Past the chunks of Transformers' scans and of our runner, with each layer's output."""
    ids = torch.randint(8, VOCABULARY // 2, (1, LONG), generator=torch.Generator().manual_seed(1))
    expected = stock(input_ids=ids, output_hidden_states=True)
    with _on_its_tier(ours), mock.patch.object(runner, "CHUNK_TOKENS", LONG // STEPS):
        actual = ours(input_ids=ids, output_hidden_states=True)
    _within(token_errors(actual.logits[0], expected.logits[0]).max(), FLOAT, "logits")
    for own, wanted in zip(actual.hidden_states, expected.hidden_states, strict=True):
        _within(token_errors(own, wanted).max(), FLOAT, "hidden states")


def _check_fp8(ours, stock, expected):
    with _on_its_tier(optimize_model(ours, None, kv_cache="fp8")):
        actual = stepped_logits(ours)
        _generate(ours)
    _within_rounding(actual, stock, expected, FP8, _rounding_the_cache, "logits")


def _check_int4(ours, stock):
    """This puts the dequantized weights into `stock`."""
    size = explain(stock).weight_bytes
    share = explain(optimize_model(ours, "sym_int4")).weight_bytes / size
    assert share < SHRUNK, f"it keeps {share:.0%} of its size"
    assert not unknown_stacks(ours), f"{unknown_stacks(ours)[0]} stays float"
    for name, weight in packed_weights(ours):
        stock.get_parameter(name).copy_(weight.dequantize())
    expected = stepped_logits(stock)
    with _on_its_tier(ours):
        actual = stepped_logits(ours)
        _generate(ours)
    rounding = partial(_rounding_inputs, stock, dict(packed_weights(ours)))
    _within_rounding(actual, stock, expected, ROUNDED, rounding, "logits on cpu")
    with _on_its_tier(optimize_model(ours, None, backend="torch")):
        _within(token_errors(stepped_logits(ours), expected).max(), EXACT, "logits on torch")


def _summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


@torch.no_grad()
def compare(model_type, *, raising=False, **overrides):
    """Run every check on `tiny_model(model_type, **overrides)`. `raising` keeps the tracebacks."""
    try:
        model = tiny_model(model_type, **overrides)
        attention = None if model_type in _LEAK_PADDING else "eager"
        stock = tiny_model(model_type, attn_implementation=attention, **overrides)
        stock.load_state_dict(model.state_dict())
        expected, generated = stepped_logits(stock), _generated(stock)
        assert not expected.isnan().any(), "its logits are NaN"
    except Exception as error:
        if raising:
            raise
        return Result(NO_STOCK, stock_error=_summary(error))

    result, ours = Result(MODULE), copy.deepcopy(model)

    def floats():
        result.tier = tier_of(optimize_model(ours, None))
        _check_floats(ours, expected, generated)

    checks = {
        "floats": floats,
        "a long prompt": lambda: result.tier == FUSED and _check_long(ours, stock),
        "fp8 cache": lambda: _check_fp8(ours, stock, expected),
        "sym_int4": lambda: _check_int4(model, stock),
    }
    for name, check in checks.items():
        try:
            check()
        except Exception as error:
            if raising:
                raise
            result.faults.append(f"{name}: {_summary(error)}")
    return result
