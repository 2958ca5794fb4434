"""Compiling a traced cell's time loops."""

import hashlib
import linecache
from collections import namedtuple
from functools import cached_property
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ...definitions.cell import Weights
from ..buffers import Outputs, Saved
from ..plan import Plan, Resident, Streamed, step_products
from ..resident.launcher import ResidentLoops
from ..step.arguments import Form, Gradients, Types, make_form
from ..streamed.layout import Layout, make_layout
from ..streamed.phases import streamed_phases
from ..triton_internals import INT32, Constants, Kernel, Pointer, as_device_function
from . import resident_sums
from .description import Description, Formulas, Phase, as_signature
from .functions import traced_functions

NO_GRADIENTS = Gradients(*[None] * len(Gradients._fields))


class TracedSequences(NamedTuple):
    """`Sequences`, with the words through which resident blocks add up their sums over units."""

    lengths: Any
    offsets: Any
    order: Any
    reset: Any
    sums: Any


class _Facts(NamedTuple):
    """What a traced cell's FORM has beyond a `Form`."""

    vector_strides: tuple[int, ...]  # from one head's to the next
    first_of_gates: int
    blocks: int


_PhaseFacts = namedtuple("_PhaseFacts", _Facts._fields + Phase._fields)  # type: ignore[misc]


def _compiled(source: str) -> dict[str, Any]:
    """Triton reads a function's source, which `inspect` finds in the line cache."""
    name = f"<traced cell {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope: dict[str, Any] = {"Math": None, "__name__": __name__}
    exec(compile(source, name, "exec"), scope)
    functions = [each for each in scope if each.startswith(("forward", "backward"))]
    return {each: as_device_function(scope[each], {"Math": tl.constexpr}) for each in functions}


class TracedTypes(Types):
    def __init__(self, description: Description, formulas: Formulas, blocks: int = 1) -> None:
        d, f = description, formulas
        super().__init__(as_signature(d, d.gates or (1,), len(d.state_dtypes)))

        def pointer(dtype: torch.dtype) -> Pointer:
            return Pointer(dtype, aligned=d.hidden * dtype.itemsize % 16 == 0)

        counts = zip(d.vector_dtypes, d.vector_counts, strict=True)
        vectors = [(pointer(dtype), count * d.hidden) for dtype, count in counts for _ in range(count)]
        w_hh = (pointer(d.weight_dtype),) * d.heads if d.gates else None
        self.weights = Weights(None, w_hh, peephole=tuple(each for each, _ in vectors) or None)
        self.rows, self.states = Pointer(d.input_dtype), tuple(map(Pointer, d.state_dtypes))
        self.sequences: Any = TracedSequences._make((*self.sequences, self.scratch))
        self.outputs = Outputs(Pointer(d.output_dtype), None, None)
        operand = Pointer(d.dtype) if d.differentiable and d.gates else None
        self.saved = Saved(None, self.scratch if f.saved_columns else None, operand, None)
        totals = self.scratch if f.vector_columns else None
        self.gradients = Gradients(self.outputs.y, INT32, INT32, None, Pointer(d.dtype), None, totals)

        self.form: Form = make_form(self.signature, 0)._replace(
            traced=True,
            reverse=d.reverse,
            constants=d.constants,
            stages=1,
            inputs=d.inputs,
            outputs=d.outputs,
            slots=f.gradient_columns,
            all_slots=f.gradient_columns,
            peepholes=f.vector_columns,
            float_columns=f.saved_columns,
            exchanged=0 if f.phases else f.buffers,
        )
        self.facts = _Facts(tuple(stride for _, stride in vectors), (*f.first_of_gates, 0)[0], blocks)
        self.formulas, self.math = _compiled(f.source), traced_functions(d.exact)


class ResidentTraced:
    def __init__(self, description: Description, formulas: Formulas, tiling: Resident) -> None:
        t = TracedTypes(description, formulas, tiling.blocks)
        sum_units = resident_sums.within_block if tiling.blocks == 1 else resident_sums.between_blocks
        roles = {"forward": "step", "backward": "gradient"}
        functions = {roles[name]: each for name, each in t.formulas.items()}
        t.stages = (Constants(t.form, t.facts, **functions, **t.math, sum_units=sum_units),)
        self.loops = ResidentLoops(t, tiling)
        self.scratch_words, self.vector_rows = self.loops.scratch_words, self.loops.vector_rows
        self.sum_words = description.heads * formulas.buffers * tiling.blocks * (tiling.blocks > 1)  # for each row

    def kernel(self, backward: bool) -> Kernel:
        return self.loops.backward_kernel if backward else self.loops.forward_kernel


class StreamedTraced:
    sum_words = 0

    def __init__(self, description: Description, formulas: Formulas, tiling: Streamed) -> None:
        self.types, self.phases, self.tiling = TracedTypes(description, formulas), formulas.phases, tiling
        s = as_signature(description, description.gates, max(formulas.buffers, 1))
        # A pass gets only the products that it takes, since one that is alone in its step has another layout.
        # Backward leaves out any whose operand has no gradient.
        self.taken = [sorted({each.product for each in phases} - {-1}) for phases in (*self.phases, ())[:2]]
        self.products = []
        for back, taken in zip((False, True), self.taken, strict=True):
            by_row = sorted(step_products(s, tiling, back), key=lambda each: each.first_row)
            self.products.append([by_row[index] for index in taken])
        self.layouts: list[Layout] = [make_layout(s, products) for products in self.products]

    def _phase(self, name: str, phase: Phase, taken: list[int]) -> Constants:
        t, phase = self.types, phase._replace(product=taken.index(phase.product) if phase.product >= 0 else -1)
        return Constants(t.form, _PhaseFacts._make((*t.facts, *phase)), formula=t.formulas[name], **t.math)

    def _compile(self, backward: bool) -> Kernel:
        t, name = self.types, "backward" if backward else "forward"
        numbered = enumerate(self.phases[backward])
        phases = tuple(self._phase(f"{name}_{index}", each, self.taken[backward]) for index, each in numbered)
        products = tuple(map(Constants, self.products[backward], self.layouts[backward].areas))
        types = (INT32, INT32, t.rows, t.weights, t.sequences, t.states, t.states, t.outputs, t.saved)
        types += (t.gradients if backward else NO_GRADIENTS, t.scratch)  # type: ignore[assignment]
        constants = (phases, products, Constants(self.tiling))
        return Kernel(streamed_phases, types, constants, self.tiling.warps, cooperative=True)

    @cached_property
    def _forward(self) -> Kernel:
        return self._compile(False)

    @cached_property
    def _backward(self) -> Kernel:
        return self._compile(True)

    def kernel(self, backward: bool) -> Kernel:
        return self._backward if backward else self._forward

    def scratch_words(self, plan: Plan, batch: int, backward: bool) -> tuple[int, int]:
        return self.layouts[backward].words(batch), self.layouts[backward].counter_words

    def vector_rows(self, plan: Plan, batch: int) -> int:
        return batch
