"""Makes a model into one rank's share, or shard, while it loads."""

import re
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..compiler.exchanges import BorderLayer, GatheredLinear, PartialLinear
from ..families.spec import AttentionSpec, MlpSpec, bodies_of
from ..mixins import Mixin, extend
from ..quant.convert import Target
from ..quant.cutting import column_unit
from ..quant.formats import Format
from ..quant.weight import PackedWeight, parameter_like
from . import weights
from .cuts import Columns, Cuts, HeadShare, Rows, attention_cuts, mlp_cuts, vocabulary_cut
from .mixins import SplitDecoder, SplitEmbedding, SplitModel
from .outline import Outline, width_of
from .ranks import Ranks
from .resizing import renumber_layers, resize_attention, resize_linear

_PERMUTED = (
    "each rank holds all of the act-order output projections, whose columns cannot be divided: "
    "pp_size is faster"
)


def _stage_layers(count: int, stage: int, stages: int) -> range:
    return range(*(-(-count * each // stages) for each in (stage, stage + 1)))


class Share:
    """In this order: `pack` or `take` for any tensors, `take_the_rest`, `connect`, `finish`."""

    def __init__(self, model: Any, ranks: Ranks, formats: Mapping[str, Format]) -> None:
        """This drops other stages' layers from `model`, which has no weights yet."""
        self.ranks, self._outline = ranks, (outline := Outline.of(model))
        paths = {module: path for path, module in model.named_modules()}
        self._layers = _stage_layers(len(outline.layers), ranks.stage, ranks.sizes.pipeline)
        self._heads: dict[nn.Module, HeadShare] = {}
        self._cuts: Cuts = {}
        for index in self._layers if ranks.sizes.tensor > 1 else ():
            (attention,) = bodies_of(layer := outline.layers[index], AttentionSpec)
            parent = model.get_submodule(paths[attention.output].rpartition(".")[0])
            place = ranks.part, ranks.sizes.tensor
            self._heads[parent] = HeadShare.of(attention.heads, *place)
            self._cuts |= attention_cuts(attention, self._heads[parent])
            for mlp in bodies_of(layer, MlpSpec):
                unit = column_unit(formats.get(f"{paths[mlp.output]}.weight"))
                self._cuts |= mlp_cuts(mlp, unit, *place)

        # Over the stages too: no rank then holds a tied table twice, and all share the head's work.
        self._vocabulary: dict[nn.Module, int] = {}
        for module in filter(None, (outline.embedding, outline.head)):
            self._vocabulary[module] = size = module.weight.shape[0]
            self._cuts[module] = vocabulary_cut(size, ranks.rank, ranks.sizes.world)[1]
        self.names = {
            f"{paths[module]}.{attribute}": (module, attribute)
            for module in self._cuts
            for attribute, _ in module.named_parameters(recurse=False)
        }
        """Of the tensors that are cut."""
        self._taken: dict[int, nn.Parameter] = {}

        others = (str(index) for index in range(len(outline.layers)) if index not in self._layers)
        self._elsewhere = re.compile(rf"(^|\.){outline.family.layers}\.({'|'.join(others)})\.")
        if ranks.sizes.pipeline > 1:
            # Unlike a ModuleList, this keeps the layers' names, which checkpoints and adapters use.
            own = OrderedDict((str(index), outline.stack[index]) for index in self._layers)
            setattr(outline.decoder, outline.family.layers, nn.Sequential(own))

    def is_elsewhere(self, name: str) -> bool:
        """Whether the tensor belongs to another stage."""
        return self._elsewhere.search(name) is not None

    def _remember(self, share: Tensor) -> nn.Parameter:
        parameter = parameter_like(share)
        self._taken[id(parameter)] = parameter
        return parameter

    def pack(
        self, target: Target, whole: Tensor, dtype: torch.dtype, backend: str, squares: Any
    ) -> nn.Parameter:
        """All ranks that have a part of the tensor have to do this together."""
        is_vocabulary = target.module in self._vocabulary
        summed = self.ranks.sum_over_all if is_vocabulary else self.ranks.sum_in_stage
        like = torch.empty(0, dtype=dtype, device=self.ranks.device)
        cut = self._cuts[target.module]
        return self._remember(
            weights.pack_share(target, whole, cut, like, backend, squares, summed)
        )

    def take(self, name: str, whole: Tensor, dtype: torch.dtype) -> nn.Parameter:
        module, attribute = self.names[name]
        cut, whole = self._cuts[module], whole.detach()
        if attribute == "bias":
            share = weights.cut_bias(whole, cut, self.ranks.part == 0)
        else:
            share = weights.cut_weight(module, whole, cut)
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

    def connect(self, model: Any) -> None:
        """Put in what crosses between the ranks. From here on, the model runs."""
        ranks, outline = self.ranks, self._outline
        for module, cut in self._cuts.items():
            self._connect_linear(module, cut)
        for module, share in self._heads.items():
            resize_attention(module, share)
        renumber_layers(outline.stack, outline.decoder.config, self._layers)
        first, last = outline.stack[0], outline.stack[-1]
        if ranks.stage > 0:
            _add(first, BorderLayer, receive=ranks.receive)
        if ranks.stage < ranks.sizes.pipeline - 1:
            _add(last, BorderLayer, send=ranks.send_on)
        _add(outline.decoder, SplitDecoder, ranks=ranks)
        model.requires_grad_(False).to(ranks.device)

    def _connect_linear(self, module: Any, cut: Rows | Columns) -> None:
        ranks = self.ranks
        if module is self._outline.embedding:
            size = self._vocabulary[module]
            ids = vocabulary_cut(size, ranks.rank, ranks.sizes.world)[0]
            _add(module, SplitEmbedding, ranks=ranks, own_ids=ids, whole_rows=size)
            module.padding_idx = None
        elif module in self._vocabulary:
            size = self._vocabulary[module]
            _add(module, GatheredLinear, gather=ranks.gather_from_all, whole_rows=size)
        elif isinstance(cut, Rows):
            resize_linear(module, outputs=sum(map(len, cut.own)))
        else:
            margins = weights.margins_of(module, cut.own, width_of(module))
            _add(module, PartialLinear, sum_over_ranks=ranks.sum_in_stage, margins=margins)
            resize_linear(module, inputs=len(cut.own))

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
        _add(model, SplitModel, ranks=ranks)
        note = (
            f"rank {ranks.rank} of {ranks.sizes.world} ({ranks.sizes}), with layers "
            f"{self._layers.start} to {self._layers.stop - 1}"
        )
        permuted = any(
            "permutation" in module.weight.matrix.extras
            for module in self._cuts
            if isinstance(module, PartialLinear) and isinstance(module.weight, PackedWeight)
        )
        return [note, *[_PERMUTED] * permuted]


def _add(module: nn.Module, mixin: type[Mixin], **attributes: Any) -> None:
    extend(module, mixin)
    vars(module).update(attributes)
