"""The places in a plan where Python needs a step's state, which a `Call` does not get."""

from collections.abc import Callable
from dataclasses import dataclass

from ..backends.ops import Op
from ..backends.step import Step

RunOp = Callable[[Step], None]


@dataclass(frozen=True, eq=False)
class Pause(Op):
    """It stands before an op. `function` gets the step, and a way to run that op on any step.

    No backend sees it: a `Program` keeps it apart from the ops.
    """

    function: Callable[[Step, RunOp], None]
    fewest_keys: int = 0
    """While all sequences are shorter, the op runs as it is."""
