"""Where a block keeps its neurons."""

import math
import re
from typing import NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from spellscope.errors import Unsupported
from spellscope.models.experts import expert_shape
from spellscope.models.trace import SIZES, Call, Visit
from spellscope.models.units import Units

_FFN = re.compile("(mlp|feedforward|ffn|expert)$", re.IGNORECASE)
_MIXER = re.compile("(Attention|Mixer)$")
_NOT_FFN = re.compile("(Attention|Mixer|Norm|Router)$")


class Site(NamedTuple):
    units: Units
    projection: nn.Module | None  # its inputs are the dense neurons
    experts: nn.Module | None


def widths(module: nn.Module) -> tuple[int, int] | None:
    """The input and output width of a linear layer."""
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    return (module.nx, module.nf) if isinstance(module, Conv1D) else None


def find_site(visit: Visit, hidden: int, named: nn.Module | None) -> Site:
    """From a block's first traced run. `named` is the projection that the user has chosen."""
    block = visit.block
    parent = {child: module for module in block.modules() for child in module.children()}
    apart = {
        inner
        for module in parent
        if _NOT_FFN.search(type(module).__name__)
        for inner in module.modules()
    }
    routed = [call for call in visit.calls if expert_shape(call.module)]
    for module in parent.keys() - apart - {call.module for call in routed}:
        listed = isinstance(module, nn.ModuleList) and any(map(_is_ffn, module))
        if listed or type(module).__name__.endswith("Experts"):
            raise Unsupported(
                "runs several FFNs or experts in a block with code of its own, not through the "
                "experts interface of transformers"
            )

    writers = [call for call in visit.calls if (widths(call.module) or (0, 0))[1] == hidden]
    if named is not None:
        outputs = [call for call in writers if call.module is named]
        if not outputs:
            raise Unsupported("has an anatomy.ffn_output that is no output projection")
    else:
        mixtures = {parent[call.module] for call in routed}
        ffns = [m for m in parent if _is_ffn(m) and m not in apart and m not in mixtures]
        owned = [[call for call in writers if parent[call.module] is ffn] for ffn in ffns]
        # Where there is no FFN module, the block's last projection is its own or its mixer's.
        outputs = [_output(own) for own in owned if own] or ([] if routed else writers[-1:])
    if len(outputs) > 1 or len(routed) > 1 or not (outputs or routed):
        raise Unsupported("has no one FFN in a block: set anatomy.ffn_output to its last layer")

    dense, projection, mixer = 0, None, False
    for projection, inputs in outputs:
        *tokens, dense = next(iter(inputs.values()))
        once = sum(call.module is projection for call in visit.calls) == 1
        if not once or tuple(tokens) not in (SIZES[0], (math.prod(SIZES[0]),)):
            raise Unsupported("does not run its FFNs once for each token")
        mixer = projection in apart and _MIXER.search(type(parent[projection]).__name__) is not None
    if not routed:
        return Site(Units(dense, kind="mixer" if mixer else "ffn"), projection, None)
    ((experts, inputs),) = routed
    count, width = expert_shape(experts) or (0, 0)
    shapes = list(inputs.values())
    if len(shapes) != 3 or any(shape[:-1] != (math.prod(SIZES[0]),) for shape in shapes):
        raise Unsupported("does not give its experts a choice for each token")
    return Site(Units(dense, count, shapes[1][1], width), projection, experts)


def _is_ffn(module: nn.Module) -> bool:
    return _FFN.search(type(module).__name__) is not None


def _output(writers: list[Call]) -> Call:
    """The last that changes the width, or else the last: a gate can be as wide as the stream."""
    narrowing = [call for call in writers if len(set(widths(call.module) or ())) == 2]
    return (narrowing or writers)[-1]
