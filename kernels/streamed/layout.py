"""Where a pass keeps what its products need, in its scratch memory. Sizes and places are in 32-bit words.

First come the counters and the carried states. Then, for each product, its operand and its partial sums, which grow
with the batch. Last are the copies of the weights.
"""

from typing import NamedTuple

from ...call import Signature
from ..plan import Product, cdiv
from .common import COUNTER_WORDS


class Areas(NamedTuple):
    """Those of one product. Each starts `counter_words + batch * its sample offset` in, and the copy `copy_at` more."""

    pitch: int  # of a line of the operand or the copy: the depth, padded with zeros so that all loads are whole vectors
    sides: int  # of the operand. It needs two if it is written for the next step while some block still reads it
    operand_at: int
    partials_at: int
    copies_at: int
    copy_at: int


class Layout(NamedTuple):
    areas: list[Areas]
    counter_words: int
    sample_words: int
    copy_words: int

    def words(self, batch: int) -> int:
        return self.counter_words + batch * self.sample_words + self.copy_words


def _whole_sectors(words: int) -> int:
    return cdiv(words, 8) * 8


def make_layout(signature: Signature, products: list[Product]) -> Layout:
    s, areas, copy_words = signature, [], 0
    sample_words = 2 * (s.cell.carried + s.projected) * s.directions * cdiv(max(s.hidden, s.width), 4) * 4
    for each in products:
        pitch, sides = cdiv(each.depth, 16) * 16, 2 if len(products) == each.splits == 1 and not s.one_step else 1
        line_words = s.directions * each.parts * pitch * s.dtype.itemsize // 4
        partials_at = sample_words + sides * line_words
        areas.append(Areas(pitch, sides, sample_words, partials_at, 0, copy_words))
        sample_words = partials_at + (each.gates == 1) * _whole_sectors(s.directions * each.splits * each.width)
        copy_words += each.copied * each.gates * each.width * line_words
    areas = [each._replace(copies_at=sample_words) for each in areas]
    return Layout(areas, s.directions * COUNTER_WORDS.value, sample_words, copy_words)
