"""Rounds the products behind compared values, so that each kernel which recomputes one gets the same bits.

CUDA fuses a product into an addition in some kernels and not in others. A recomputed x could then differ from its own
maximum, and lose its gradient.
"""

from minidl.backend.core import dtypes, nodes
from minidl.backend.core.kernel import Launch, rewritten
from minidl.backend.core.nodes import Node
from minidl.backend.core.view import Buffer
from minidl.compiler.rewriting import rebuilt
from minidl.compiler.trace import Trace

_COMPARISONS = ("equal", "not_equal", "less", "less_equal")


def round_compared_products(trace: Trace) -> None:
    """Going backwards, as far as a call or a reduction, which no later pass repeats."""
    compared: set[Buffer | None] = set()
    for place, item in reversed(list(enumerate(trace.items))):
        if isinstance(item, Launch):
            roots = [arg for node in item.kernel.nodes if _compares(node) for arg in node.args]
            roots += [store.value for store in item.kernel.stores if item.arguments[store.slot].buffer in compared]
            behind = nodes.walk(roots, enter=lambda node: node.op != "reduce")
            compared.update(item.accesses[node.detail].buffer for node in behind if node.is_load)
            if products := {node for node in behind if node.op == "multiply" and dtypes.is_float(node.dtype)}:
                trace.items[place] = _rounded(item, products)


def _compares(node: Node) -> bool:
    """Whether a node compares computed floats with each other."""
    chooses = node.op in _COMPARISONS or (node.op == "reduce" and node.detail in ("max", "softmax"))
    return chooses and all(dtypes.is_float(arg.dtype) and arg.op != "constant" for arg in node.args)


def _rounded(work: Launch, products: set[Node]) -> Launch:
    def rule(old: Node, args: tuple[Node, ...]) -> Node | None:
        return nodes.node("rounded_multiply", args, old.dtype) if old in products else None

    return rebuilt(work, rewritten(work.kernel.stores, rule))
