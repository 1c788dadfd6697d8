"""Einstein summation, as a chain of batched matrix products."""

import math
import re
from collections import Counter
from typing import NamedTuple

from minidl.autograd.observing import composite
from minidl.tensors.tensor import Tensor, require_tensor

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"


class _Term(NamedTuple):
    """A tensor with a letter for each axis."""

    tensor: Tensor
    letters: str

    def arranged(self, letters: str) -> Tensor:
        """The tensor with its axes in the order of `letters`, and of size 1 for those that it lacks."""
        ordered = self.tensor.permute([self.letters.index(one) for one in letters if one in self.letters])
        return ordered[tuple(slice(None) if one in self.letters else None for one in letters)]

    def summed(self, kept: str) -> "_Term":
        """The term summed over all letters but `kept`."""
        axes = tuple(axis for axis, one in enumerate(self.letters) if one not in kept)
        if not axes:
            return self
        return _Term(self.tensor.sum(axes), "".join(one for one in self.letters if one in kept))


@composite
def einsum(equation: str, *operands: Tensor) -> Tensor:
    """The sum of products that `equation` spells, such as "bik,bkj->bij" for a batch of matrix products.

    A letter that is not in the result is summed over, and "..." stands for axes that broadcast. Without "->" the
    result has the letters that occur once, in alphabetical order. Operands are multiplied from left to right.
    """
    inputs, output = _parse(equation, operands)
    sizes: dict[str, int] = {}
    for letters, operand in zip(inputs, operands):
        for letter, size in zip(letters, operand.shape):
            if size != 1 and sizes.setdefault(letter, size) != size:
                shapes = ", ".join(str(one.shape) for one in operands)
                raise ValueError(f"einsum {equation!r} of {shapes} has sizes {sizes[letter]} and {size} for one axis.")
    result, *terms = map(_distinct, operands, inputs)
    for number, term in enumerate(terms, 2):
        result = _contract(result, term, output + "".join(inputs[number:]), sizes)
    return result.summed(output).arranged(output)


def _parse(equation: str, operands: tuple[Tensor, ...]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with Greek ones in place of "..."."""
    left, arrow, output = equation.replace(" ", "").partition("->")
    inputs = left.split(",")
    if len(inputs) != len(operands) or not all(re.fullmatch(_TERM, term) for term in (*inputs, output)):
        raise ValueError(f'einsum needs letters for {len(operands)} tensors, as in "ik,kj->ij", but got {equation!r}.')
    if not arrow:
        output = "..." + "".join(sorted(one for one, count in Counter(left).items() if count == 1 and one.isalpha()))
    widest = ""
    for number, (term, operand) in enumerate(zip(inputs, operands)):
        require_tensor("einsum", operand)
        spare = "".join(chr(ord("α") + back) for back in reversed(range(operand.ndim - len(term) + 3)))
        inputs[number], widest = term.replace("...", spare), max(widest, spare if "..." in term else "", key=len)
        if len(inputs[number]) != operand.ndim:
            raise ValueError(f"einsum needs a letter for each axis of {operand.shape} but got {term!r}.")
    output = output.replace("...", widest)
    if len(set(output)) < len(output) or not set(output) <= set("".join(inputs)):
        raise ValueError(f"einsum needs a result of distinct letters that the operands have, but got {equation!r}.")
    return inputs, output


def _distinct(tensor: Tensor, letters: str) -> _Term:
    """The term with the diagonal taken along repeated letters, and without axes of size 1, which broadcast."""
    shape: dict[str, int] = {}
    strides: Counter[str] = Counter()
    for letter, size, stride in zip(letters, tensor.shape, tensor.element_strides):
        if size != 1:
            shape[letter] = size
            strides[letter] += stride
    return _Term(tensor._view(tuple(shape.values()), tuple(strides.values())), "".join(shape))


def _contract(first: _Term, second: _Term, needed: str, sizes: dict[str, int]) -> _Term:
    """The product of two terms, summed over the letters that are not `needed` later."""
    first, second = first.summed(needed + second.letters), second.summed(needed + first.letters)
    shared = [one for one in first.letters if one in second.letters]
    batch, inner = ("".join(one for one in shared if (one in needed) == kept) for kept in (True, False))
    rows, columns = ("".join(one for one in term.letters if one not in shared) for term in (first, second))
    letters = batch + rows + columns
    if not inner:
        return _Term(first.arranged(letters) * second.arranged(letters), letters)

    def matrices(term: _Term, *groups: str) -> Tensor:
        return term.arranged("".join(groups)).reshape([math.prod(sizes[one] for one in group) for group in groups])

    product = matrices(first, batch, rows, inner) @ matrices(second, batch, inner, columns)
    return _Term(product.reshape([sizes[one] for one in letters]), letters)
