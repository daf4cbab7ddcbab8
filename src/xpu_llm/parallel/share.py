"""Makes a model into one rank's share, or shard, while it loads."""

import re
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..compiler.exchanges import GatheredLinear, PartialLinear, SplitGroups
from ..families.reading import first_of
from ..families.spec import AttentionSpec, ExpertsSpec, bodies_of
from ..quant.convert import Target
from ..quant.formats import Format
from ..quant.weight import PackedWeight, parameter_like
from . import weights
from .blocks import BlockShare, Place, share_of
from .cuts import Columns, Cut, Cuts, Rows, vocabulary_cut
from .mixins import SplitEmbedding, SplitModel, SplitNorm, Summed, add
from .outline import Outline, height_of, is_turned, width_of
from .ranks import Ranks
from .resizing import resize, resize_config, resize_linear
from .stages import connect_stage

_PERMUTED = (
    "each rank holds all of the act-order output projections, whose columns cannot be divided: "
    "pp_size is faster"
)


class Share:
    """In this order: `pack` or `take` for any tensors, `take_the_rest`, `connect`, `finish`."""

    def __init__(self, model: Any, ranks: Ranks, formats: Mapping[str, Format]) -> None:
        """This drops other stages' layers from `model`, which has no weights yet."""
        self.ranks, self._outline = ranks, (outline := Outline.of(model))
        self._paths = paths = {module: path for path, module in model.named_modules()}
        self._layers = own = outline.stage(ranks.stage, ranks.sizes.pipeline)

        def format_of(module: nn.Module, attribute: str) -> Format | None:
            return formats.get(f"{paths[module]}.{attribute}")

        self._blocks: list[tuple[Any, BlockShare]] = []
        for index in own if ranks.sizes.tensor > 1 else ():
            place = Place(ranks.part, ranks.sizes.tensor, index, format_of)
            for body in bodies_of(outline.layers[index], object):
                if (block := share_of(body, place)) is not None:
                    self._blocks.append((body, block))
        self._linears: Cuts = {
            module: cut for _, block in self._blocks for module, cut in block.linears.items()
        }
        self._vectors = [
            (outline.holder_of(each.values), each)
            for _, block in self._blocks
            for each in block.vectors
        ]

        # Over the stages too: no rank then holds a tied table twice, and all share the head's work.
        table, projection = outline.layer_inputs or (None, None)
        self._vocabulary: dict[nn.Module, int] = {}
        for module in filter(None, (outline.embedding, outline.head, table)):
            self._vocabulary[module] = size = module.weight.shape[0]
            self._linears[module] = vocabulary_cut(size, ranks.rank, ranks.sizes.world)[1]
        self._over_all = {*self._vocabulary, projection}
        if projection is not None:
            width = height_of(projection) // len(outline.layers)
            self._own_inputs = range(own.start * width, own.stop * width)
            rows = [self._own_inputs]
            self._linears[projection] = Rows(rows, rows * (ranks.part > 0))

        self._cuts: dict[tuple[nn.Module, str], Cut] = {
            (module, attribute): cut
            for module, cut in self._linears.items()
            for attribute, _ in module.named_parameters(recurse=False)
        }
        for body, block in self._blocks:
            for stack, cut in block.stacks.items():
                names = (
                    each
                    for each in (stack, f"{stack}_bias")
                    if first_of(body.experts, each) is not None
                )
                self._cuts |= {(body.experts, name): cut for name in names}
        self.names = {f"{paths[module]}.{name}": (module, name) for module, name in self._cuts}
        """Of the large tensors that are cut."""
        self._taken: dict[int, nn.Parameter] = {}

        others = (str(index) for index in range(len(outline.layers)) if index not in self._layers)
        self._elsewhere = re.compile(rf"(^|\.){outline.family.layers}\.({'|'.join(others)})\.")
        if ranks.sizes.pipeline > 1:
            # Unlike a ModuleList, this keeps the layers' names, which checkpoints and adapters use.
            kept = OrderedDict((str(index), outline.stack[index]) for index in own)
            setattr(outline.decoder, outline.family.layers, nn.Sequential(kept))

    def is_elsewhere(self, name: str) -> bool:
        """Whether the tensor belongs to another stage."""
        return self._elsewhere.search(name) is not None

    def _remember(self, share: Tensor) -> nn.Parameter:
        parameter = parameter_like(share)
        self._taken[id(parameter)] = parameter
        return parameter

    def pack(
        self, target: Target, whole: Tensor, dtype: torch.dtype, backend: str, inputs: Any
    ) -> nn.Parameter:
        """All ranks that have a part of the tensor have to do this together."""
        is_everywhere = target.module in self._over_all
        summed = self.ranks.sum_over_all if is_everywhere else self.ranks.sum_in_stage
        like = torch.empty(0, dtype=dtype, device=self.ranks.device)
        cut = self._cuts[target.module, target.attribute]
        return self._remember(weights.pack_share(target, whole, cut, like, backend, inputs, summed))

    def take(self, name: str, whole: Tensor, dtype: torch.dtype) -> nn.Parameter:
        module, attribute = self.names[name]
        cut, whole = self._cuts[module, attribute], whole.detach()
        if attribute.endswith("bias"):
            share = weights.cut_bias(whole, cut, self.ranks.part == 0)
        else:
            share = weights.cut_weight(whole, is_turned(module, attribute), cut)
        share = share if isinstance(share, PackedWeight) else share.to(dtype)
        return self._remember(share.to(self.ranks.device))

    def take_the_rest(self, release: Callable[[Tensor], None]) -> None:
        """Cut the tensors that the model has whole, and `release` those. Ties stay."""
        holders = defaultdict(list)
        for name, (module, attribute) in self.names.items():
            if id(whole := getattr(module, attribute)) not in self._taken:
                holders[id(whole)].append(name)
        for names in holders.values():
            whole = getattr(*self.names[names[0]])
            share = self.take(names[0], whole, whole.dtype)
            for name in names:
                setattr(*self.names[name], share)
            release(whole.packed if isinstance(whole, PackedWeight) else whole.detach())
        for holder, vector in self._vectors:
            assert holder is not None
            whole = getattr(*holder)
            dim = whole.shape.index(len(vector.values))
            part = weights.cut_along(whole.detach(), dim, vector.rows)
            setattr(*holder, parameter_like(part) if isinstance(whole, nn.Parameter) else part)
            resize(holder[0], vector.sizes)

    def connect(self, model: Any) -> None:
        """Put in what crosses between the ranks. From here on, the model runs."""
        for module, cut in self._linears.items():
            self._connect_linear(module, cut)
        for body, block in self._blocks:
            if isinstance(body, ExpertsSpec):
                resize(body.experts, block.sizes)
                self._connect_experts(model, body)
            else:
                resize(self._parent_of(model, body.output), block.sizes)
                self._connect_norms(body, block)
            if isinstance(body, AttentionSpec):
                resize_config(self._outline.decoder.config, body, block.sizes["num_heads"])
        connect_stage(self._outline, self._layers, self.ranks)
        model.requires_grad_(False).to(self.ranks.device)

    def _parent_of(self, model: Any, module: nn.Module) -> nn.Module:
        return model.get_submodule(self._paths[module].rpartition(".")[0])

    def _connect_linear(self, module: Any, cut: Cut) -> None:
        ranks, outline = self.ranks, self._outline
        if module is outline.head:
            size = self._vocabulary[module]
            add(module, GatheredLinear, gather=ranks.gather_from_all, whole_rows=size)
        elif module in self._vocabulary:
            size = self._vocabulary[module]
            ids = vocabulary_cut(size, ranks.rank, ranks.sizes.world)[0]
            add(module, SplitEmbedding, ranks=ranks, own_ids=ids, whole_rows=size)
            module.padding_idx = None
            if module is not outline.embedding:
                module.kept_columns = slice(self._own_inputs.start, self._own_inputs.stop)
        elif isinstance(cut, Columns):
            margins = weights.margins_of(module, cut.own, width_of(module))
            total = ranks.sum_in_stage
            add(module, PartialLinear, sum_over_ranks=total, margins=margins, split_norms={})
            resize_linear(module, inputs=len(cut.own))
        else:
            resize_linear(module, outputs=cut.count)

    def _connect_norms(self, body: Any, block: BlockShare) -> None:
        for name, heads in block.split_norms.items():
            size, firsts = heads.whole_size, heads.firsts
            own = tuple(first // size for first in firsts)
            split = SplitGroups(
                own, heads.whole_groups, size // firsts.step, self.ranks.sum_in_stage
            )
            body.output.split_norms[name] = split
            holder = self._outline.holder_of(getattr(body, name).weight)
            assert holder is not None
            add(holder[0], SplitNorm, split=split)

    def _connect_experts(self, model: Any, spec: ExpertsSpec) -> None:
        """One all-reduce follows the routed experts and the shared one."""
        total, latent = self.ranks.sum_in_stage, spec.latent or ()
        vars(spec.experts)["block_sum"] = total
        terms = [
            latent[-1] if latent else spec.experts,
            *([spec.shared.output] if spec.shared else []),
        ]
        for each in terms:
            if isinstance(each, PartialLinear):
                each.sum_over_ranks = None
        # The eager path can do the same only after a module that has both, and nothing else.
        block = self._parent_of(model, spec.experts)
        known = {spec.router, spec.experts, spec.shared_gate, *latent, *terms}
        parts = (each for each in block.children() if not isinstance(each, nn.Identity))
        is_alone = all(known.intersection(each.modules()) for each in parts)
        for each in [block] if is_alone and set(terms) <= set(block.modules()) else terms:
            add(each, Summed, sum_terms=total)

    def finish(self, model: Any) -> list[str]:
        """Once the model is optimized. Returns notes."""
        ranks, decoder = self.ranks, self._outline.decoder
        built = decoder.fusion.current(decoder)
        if built.whole is None:
            # Its code may do what the family does not know of, and the cuts do not allow for.
            raise ValueError(
                f"This {self._outline.model_type} cannot be split over processes, because "
                f"{built.reason}. Pass a device_map that names several devices instead."
            )
        add(model, SplitModel, ranks=ranks)
        note = (
            f"rank {ranks.rank} of {ranks.sizes.world} ({ranks.sizes}), with layers "
            f"{self._layers.start} to {self._layers.stop - 1}"
        )
        permuted = any(
            "permutation" in module.weight.matrix.extras
            for module in self._linears
            if isinstance(module, PartialLinear) and isinstance(module.weight, PackedWeight)
        )
        return [note, *[_PERMUTED] * permuted]
