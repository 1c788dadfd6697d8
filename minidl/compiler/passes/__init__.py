"""The optimising passes, one a file. `optimise` gives their order."""

from minidl.backend.core.kernel import Launch
from minidl.compiler.passes.biases import absorb_biases
from minidl.compiler.passes.dead import remove_dead_work
from minidl.compiler.passes.epilogues import fuse_epilogues
from minidl.compiler.passes.hoist import hoist_collectives
from minidl.compiler.passes.inline import inline_maps
from minidl.compiler.passes.merge import merge_kernels
from minidl.compiler.passes.pad import pad_rows
from minidl.compiler.passes.picks import look_up_picks
from minidl.compiler.passes.rename import rename_overwrites
from minidl.compiler.passes.rounding import round_compared_products
from minidl.compiler.passes.share import share_equal_work
from minidl.compiler.passes.stack import stack_sorts, stack_terms
from minidl.compiler.passes.stage import stage_indirect_operands
from minidl.compiler.rewriting import specialised
from minidl.compiler.trace import Trace

PASSES = (
    rename_overwrites,
    remove_dead_work,
    share_equal_work,
    stack_terms,
    stack_sorts,
    share_equal_work,  # Again, to read the parts of a stacked result where they lie.
    absorb_biases,
    pad_rows,
    stage_indirect_operands,
    round_compared_products,
    inline_maps,
    remove_dead_work,
    inline_maps,  # Again, since a fused reader may by now load all that a stored map is made from.
    remove_dead_work,
    merge_kernels,
    remove_dead_work,
    fuse_epilogues,
    look_up_picks,
    hoist_collectives,
)


def optimise(trace: Trace) -> None:
    """Run every pass over `trace`."""
    trace.items = [specialised(item) if isinstance(item, Launch) else item for item in trace.items]
    for run in PASSES:
        run(trace)
