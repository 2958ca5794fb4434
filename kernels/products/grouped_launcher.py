"""Cutting a list of products into the jobs of `grouped.py`, and launching them."""

from collections.abc import Sequence
from functools import cache
from math import gcd

import torch

from ..plan import cdiv
from ..triton_internals import INT32, Constants, Kernel, Pointer
from . import grouped
from .product import Product, Term, Transposed, bind

HEIGHT, WIDTH, WARPS, BLOCKS_ON_SM = 128, 128, 8, 2
PIECE, ADDED_AT_ONCE = grouped.PIECE.value, grouped.ADDED_AT_ONCE.value
LEAST_SHARE = 256  # below this, storing and adding the parts takes longer than computing them
MOST_SHARE = 16384  # the tensor cores' sums truncate, so the error grows with their length
ADDRESS = Pointer(torch.float32, aligned=False)
NO_TERM = (0, 0, 0, 0, 0)


def _term_arguments(term: Term) -> tuple[int, ...]:
    return term.left.at, term.right.at, term.left.stride, term.right.stride, term.depth


def _vectors(products: Sequence[Product]) -> tuple[int, int, int]:
    """How many values can be moved at once, in every left operand, every right one and every result."""
    left = right = out = 4
    for result, height, width, transposed, terms in products:
        out = gcd(out, result.at >> 2, result.stride, width)
        for a, b, depth in terms:
            left = gcd(left, a.at >> 2, a.stride, height if transposed & 1 else depth)
            right = gcd(right, b.at >> 2, b.stride, depth if transposed & 2 else width)
    return left, right, out


class GroupedProducts:
    """For one device. Its kernels are compiled when they are first launched."""

    def __init__(self, device: torch.device, sms: int) -> None:
        self.device, self.slots = device, BLOCKS_ON_SM * sms
        self._kernel, self._adding_kernel = cache(self._compile), cache(self._compile_adding)

    @staticmethod
    def _compile(count: int, vectors: tuple[int, int, int], forms: frozenset[Transposed]) -> Kernel:
        product, term = (INT32, INT32, ADDRESS, INT32, INT32, INT32, INT32), (ADDRESS, ADDRESS, INT32, INT32, INT32)
        types = ((product,) * count, (term,) * 2 * count)
        tiling = grouped.Tiling(HEIGHT, WIDTH, WARPS, *vectors, tuple(sorted(map(int, forms))))
        registers = min(255, 65536 // (32 * WARPS * BLOCKS_ON_SM) // 8 * 8)
        return Kernel(grouped.grouped_products, types, (Constants(tiling),), WARPS, registers=registers)

    @staticmethod
    def _compile_adding(count: int) -> Kernel:
        return Kernel(grouped.add_parts, (((ADDRESS, ADDRESS, INT32, INT32),) * count,), (), 4)

    def run(self, products: Sequence[Product], given: Sequence[int], stream: int) -> None:
        """The longest jobs should come first."""
        products = bind(products, given)
        sizes = [
            (cdiv(each.height, HEIGHT) * cdiv(each.width, WIDTH), sum([term.depth for term in each.terms]))
            for each in products
        ]
        even_share = sum([tiles * depth for tiles, depth in sizes]) // self.slots
        longest = min(max(even_share, LEAST_SHARE), MOST_SHARE)
        jobs, arguments, sums, alive = 0, [], [], []
        for (out, height, width, transposed, _), (tiles, depth) in zip(products, sizes, strict=True):
            parts = max(round(depth / longest), 1) if out.stride == width else 1
            at = out.at
            if parts > 1:
                alive.append(torch.empty(parts * height * width, dtype=torch.float32, device=self.device))
                at = alive[-1].data_ptr()
                sums.append((out.at, at, height * width, parts))
            arguments.append((jobs, int(transposed), at, out.stride, height, width, cdiv(depth, parts * PIECE) * PIECE))
            jobs += tiles * parts
        terms = [each for product in products for each in (*map(_term_arguments, product.terms), NO_TERM, NO_TERM)[:2]]
        kernel = self._kernel(len(products), _vectors(products), frozenset([each.transposed for each in products]))
        kernel.launch((jobs, 1), stream, (tuple(arguments), tuple(terms)))
        if sums:
            grid = (cdiv(max([each[2] for each in sums]), ADDED_AT_ONCE), len(sums))
            sums += [(0, 0, 0, 0)] * (len(products) - len(sums))  # so that their number compiles nothing new
            self._adding_kernel(len(products)).launch(grid, stream, (tuple(sums),))
