"""Runs a few tokens through both tiers, and compares them stage by stage.

Each fused stage starts from the eager path's own input to it. Rounding then cannot add up over
the layers, so the tolerance can be tight enough to notice a small change in one.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import Plan, ops
from ..backends.step import Step
from ..compiler.program import state_of
from ..families.spec import BlockList, ExpertsSpec, NotFusable, bodies_of, rope_in
from ..kv.hybrid import parts_of
from ..kv.specs import IndexSpec, KvSpec, StateSpec
from ..quant.convert import packed_weights
from ..runtime.runner import Inputs, Runner
from .arguments import CACHE_ARGUMENTS, RECORDED_OUTPUTS, cache_argument
from .float32 import in_float32
from .layerwise import LayerCalls, LayerRunner, layer_call
from .probes import PLAIN, Probe

# Uneven, so that a change to the rotation shows in the keys.
_POSITIONS = [0, 2, 7, 13]
_FLOAT_TOLERANCE = 1e-3
# The tiers round slightly different activations to int8, and so round some the other way: a few
# in a float32 model, and many in a 16-bit one.
_INT8_TOLERANCE = {4: 0.02, 2: 0.06}
_ROUNDINGS_IN_A_LAYER = 8
_LARGE_LOGIT = 1000


class TiersDisagree(NotFusable):
    """Transformers computes something else than the family says."""


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    for module in modes:
        module.training = False
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@dataclass
class _Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None

    @property
    def states(self) -> Tensor:
        return self.args[0] if self.args else self.kwargs["hidden_states"]


def _chooser_of(mixture: ExpertsSpec) -> nn.Module:
    """The module whose call shows the choice of experts."""
    return mixture.router if mixture.weighs_inputs else mixture.experts


def _choice_in(call: _Call, mixture: ExpertsSpec) -> tuple[Tensor, Tensor, Tensor]:
    """The states, the chosen experts, and their weights."""
    if mixture.weighs_inputs:
        weights, chosen = call.output[0].topk(mixture.routing.chosen)
        return call.states, chosen, weights
    states, chosen, weights = (*call.args, *call.kwargs.values())
    return states, chosen, weights


class _EagerPath:
    """One forward on the eager path, with what went into and came out of some modules."""

    def __init__(
        self,
        root: Any,
        decoder: Any,
        layers: Mapping[nn.Module, BlockList],
        probe: Probe,
        config: Any = None,
    ) -> None:
        """With a `config`, the cache also has that model's other kinds of layer."""
        table = decoder.get_input_embeddings().weight
        count, device = len(_POSITIONS), root.device
        ids = [len(table) * (i + 1) // (count + 1) for i in range(count)]
        self.ids = torch.tensor([ids], device=device)
        self.positions = torch.tensor([_POSITIONS], device=device) + probe.first_position
        self.probe, self._eps = probe, torch.finfo(table.dtype).eps
        is_packed = any(packed_weights(root))
        self.tolerance = _INT8_TOLERANCE[table.itemsize] if is_packed else _FLOAT_TOLERANCE
        self.errors: dict[str, Tensor] = {}
        self._routing_errors: list[Tensor] = []

        experts = [
            _chooser_of(each) for spec in layers.values() for each in bodies_of(spec, ExpertsSpec)
        ]
        if any(rope.multimodal for rope in filter(None, map(rope_in, layers.values()))):
            # The text's, and then one for each axis.
            self.positions = torch.stack(
                [self.positions] * 2 + [self.positions // n for n in (2, 3)]
            )
        layout = [] if config is not None else list(map(state_of, layers.values()))
        self._thread = threading.get_ident()
        arguments = {"position_ids": self.positions, "use_cache": True, "return_dict": True}
        arguments |= {name: False for name in RECORDED_OUTPUTS if getattr(root.config, name, 0)}
        # Float16 can overflow where the fused tier's float32 does not.
        for is_wide in (False, True) if table.dtype == torch.float16 else (False,):
            self.calls: dict[nn.Module, _Call] = {}
            self._order: list[nn.Module] = []
            self.cache = probe.cache(layout, config)
            with evaluating(root), ExitStack() as stack:
                if is_wide:
                    stack.enter_context(in_float32(layers))
                for module in dict.fromkeys([decoder, *layers, *experts]):
                    enter = module.register_forward_pre_hook(self._enter, with_kwargs=True)
                    stack.enter_context(enter)
                    stack.enter_context(module.register_forward_hook(self._leave))
                cache = {cache_argument(type(root)): self.cache}
                self.output = root.forward(self.ids, **arguments, **cache)
            if table.dtype != torch.float16 or not self.output[0].isnan().any():
                break
        if [module for module in self._order if module in layers] != list(layers):
            raise TiersDisagree("its layers do not each run once, in order")

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == self._thread:
            self._order.append(module)
            copies = {name: _copy(value) for name, value in kwargs.items()}
            self.calls[module] = _Call(tuple(map(_copy, args)), copies)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if threading.get_ident() == self._thread:
            self.calls[module].output = _copy(output)

    def excess(self, ours: Tensor, stock: Tensor, before: Tensor | float = 0) -> Tensor:
        """Each row's error as a share of what is allowed: over 1 fails.

        A layer is judged by what it adds to the residual stream, which can be far larger.
        """
        eps = torch.finfo(stock.dtype).eps
        stock = stock.float()
        ours, before = ours.to(stock).view(stock.shape), torch.as_tensor(before).to(stock)
        masked = stock.isinf() & (ours == stock)
        stock, ours = stock.masked_fill(masked, 0), ours.masked_fill(masked, 0)
        tolerance = self.tolerance + _ROUNDINGS_IN_A_LAYER * max(eps, self._eps)
        allowed = tolerance * (stock - before).norm(dim=-1)
        allowed += 2 * eps * stock.norm(dim=-1) + torch.finfo(torch.float32).tiny
        return (ours - stock).norm(dim=-1) / allowed

    def compare(self, stage: str, ours: Tensor, stock: Tensor, before: Tensor | float = 0) -> None:
        errors = self.excess(ours, stock, before)
        # A probe's extreme inputs can tip a rounding for some tokens, and a fault shows in all.
        error = errors.min() / 2 if self.probe.pasts else errors.mean()
        self.errors[stage] = error.to(self.ids.device)

    def run_layer(self, plan: Plan, step: Step, spec: BlockList, start: int, stop: int) -> None:
        """With the eager path's choice of experts, since rounding can tip a close one."""
        mixtures = iter(bodies_of(spec, ExpertsSpec))
        for index, op in enumerate(plan.ops[start:stop], start + 1):
            if isinstance(op, ops.Route):
                plan.run(step, start, index)
                routes, mixture = step.buffers[op.output], next(mixtures)
                states, chosen, weights = _choice_in(self.calls[_chooser_of(mixture)], mixture)
                ours, stock = (
                    routes.new_zeros(len(routes), op.logits.width).scatter(
                        1, where.long(), what.float()
                    )
                    for what, where in (routes.chunk(2, 1), (weights, chosen))
                )
                errors = self.excess(ours, stock.to(states.dtype))
                self._routing_errors.append(errors.to(self.ids.device))
                routes.copy_(torch.cat([weights.float(), chosen], 1))
                start = index
        plan.run(step, start, stop)

    def judge(self) -> None:
        if self._routing_errors:
            # Close choices differ for some tokens, and another rule would for all.
            self.errors["the choice of experts"] = torch.cat(self._routing_errors).quantile(0.25)
        errors = torch.stack(list(self.errors.values())).tolist()
        for stage, error in zip(self.errors, errors, strict=True):
            if not error <= 1:
                raise TiersDisagree(
                    f"the self-check found that the fused tier and Transformers' own code differ "
                    f"in {stage}{self.probe.name}, by {error:.3g} times the tolerance"
                )


def _copy(value: Any) -> Any:
    """Later code may change a tensor in place."""
    if type(value) is tuple:
        return tuple(map(_copy, value))
    return value.clone() if type(value) is Tensor else value


def _compare_state(stock: _EagerPath, spec: StateSpec, ours: Any, own: Any, layer: int) -> None:
    if isinstance(spec, IndexSpec):
        keys = (each.group_keys() for each in (ours, own))
        stock.compare(f"the index of layer {layer}", *(each.flatten(1) for each in keys))
    elif not isinstance(spec, KvSpec):
        for name in ("conv_states", "recurrent_states")[: 1 + bool(spec.matrices)]:
            pair = (getattr(each, name)[0].flatten(1) for each in (ours, own))
            floats = (each if each.is_floating_point() else each.float() for each in pair)
            stock.compare(f"the {name} of layer {layer}", *floats)
    elif not stock.probe.pasts:
        stock.compare(f"the keys of layer {layer}", ours.keys, own.keys)
        stock.compare(f"the values of layer {layer}", ours.values, own.values)


def check_decoder(
    runner: Runner, root: nn.Module, decoder: Any, probe: Probe = PLAIN
) -> tuple[type, type]:
    """Returns the classes of the decoder's output and of `root`'s, which the fused tier keeps."""
    program, plan = runner.program, runner.plan
    layers = dict(zip(getattr(decoder, runner.family.layers), runner.layers, strict=True))
    stock = _EagerPath(root, decoder, layers, probe)
    stock_cache, cache = stock.cache, probe.cache(runner.layout)
    lengths = [layer.get_seq_length() - cache.get_seq_length() for layer in stock_cache.parts]
    if lengths != [len(_POSITIONS)] * len(runner.states):
        raise TiersDisagree("its layers do not each have a layer of the cache")
    if extra := set(list(stock.output)[1:]) - {*CACHE_ARGUMENTS}:
        raise NotFusable(f"its forward also returns {min(extra)}")
    calls = [stock.calls[layer] for layer in layers]
    last = calls[-1].output
    states = [*(call.states for call in calls), last if isinstance(last, Tensor) else last[0]]
    if program.streams and program.streams.stacked:
        states = [each.movedim(0, 2).flatten(2) for each in states]

    step = runner.step(runner.prepare(Inputs(stock.ids, cache, None, stock.positions)), cache)
    # A plan over several devices replaces the buffer as it goes.
    buffers, hidden = step.buffers, program.hidden
    plan.run(step, 0, program.bounds[0])
    stock.compare("the embedding", buffers[hidden], states[0])
    for i, spec in enumerate(runner.layers):
        buffers[hidden].copy_(states[i][0])
        stock.run_layer(plan, step, spec, *program.bounds[i : i + 2])
        parts = (parts_of([each.layers[i]]) for each in (cache, stock_cache))
        for state, ours, own in zip(runner.layout[i], *parts, strict=True):
            ours.advance(len(_POSITIONS))
            _compare_state(stock, state, ours, own, i)
        stock.compare(f"layer {i}", buffers[hidden], states[i + 1], states[i].float())
    buffers[hidden].copy_(states[-1][0])
    plan.run(step, program.bounds[-1])
    result = buffers[program.logits or program.output][None]
    stock.compare(
        "the output", runner.finish(result) if program.logits else result, stock.output[0]
    )
    stock.judge()
    return type(stock.output if root is decoder else stock.calls[decoder].output), type(
        stock.output
    )


def check_large_logits(runner: Runner, owner: Any) -> None:
    """A soft cap hardly changes the small logits of a few random tokens."""
    seen, thread = [], threading.get_ident()

    def enlarge(module: nn.Module, args: Any, logits: Tensor) -> Tensor | None:
        if threading.get_ident() != thread:
            return None
        seen.append(torch.linspace(-_LARGE_LOGIT, _LARGE_LOGIT, logits.shape[-1]).to(logits))
        return seen[-1].expand_as(logits).clone()

    ids = torch.ones(1, 1, dtype=torch.int64, device=owner.device)
    with evaluating(owner), owner.get_output_embeddings().register_forward_hook(enlarge):
        stock = owner.forward(ids, use_cache=False, return_dict=True).logits.float()
    ours = runner.finish(seen[0].float()[None, None]) if seen else stock
    if not torch.allclose(ours, stock, rtol=0.02, atol=0.02):
        raise TiersDisagree(
            "the self-check found that the fused tier and Transformers' own code differ in large "
            "logits, as under a soft cap"
        )


def check_layers(runners: dict[nn.Module, LayerRunner], decoder: Any, probe: Probe = PLAIN) -> None:
    specs = {layer: each.spec for layer, each in runners.items()}
    stock = _EagerPath(decoder, decoder, specs, probe, decoder.config)
    masks = LayerCalls(runners, trusts_masks=True)
    for layer, runner in runners.items():
        seen, kv, name = stock.calls[layer], probe.layer(runner.index), f"layer {runner.index}"
        call = layer_call(layer, seen.args, seen.kwargs)
        runner.returns_pair = isinstance(seen.output, tuple) and len(seen.output) == 2
        output = seen.output[0] if runner.returns_pair else seen.output
        if call is None or not isinstance(output, Tensor):
            raise NotFusable("its layers can only be fused all together")
        mask = call.get("attention_mask")
        plan, step = runner.start(call, None if mask is None else masks.boolean(mask), kv)
        stock.run_layer(plan, step, runner.spec, 0, len(plan.ops))
        kv.advance(len(_POSITIONS))
        if not probe.pasts:
            keys: Any = kv.keys, stock.cache.layers[runner.index].keys
            stock.compare(f"the keys of {name}", keys[0][:, :, -keys[1].shape[2] :], keys[1])
        stock.compare(name, step.buffers[runner.hidden], output, seen.states.float())
    stock.judge()
