"""All that the kernels can work out from a signature: plans, compiled kernels, sizes, offsets. It holds no tensor."""

from collections.abc import Sequence
from functools import cache, lru_cache, partial
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from ..call import Signature
from ..definitions.cell import Weights
from . import device
from .buffers import output_buffers, reads_output, saved_offsets, saved_row_bytes
from .plan import Resident, Streamed, cdiv, tile_count
from .products.large import LargeProducts
from .products.launcher import Products, prepare_list
from .resident.launcher import ResidentLoops
from .resident.wavefront.launcher import Wavefront, WavefrontLoops
from .step.arguments import Types
from .streamed.launcher import StreamedLoops


class Layer:
    def __init__(self, types: Types, index: int) -> None:
        stack = types.signature
        self.index, self.signature = index, stack.of_layer(index)
        self.features = self.signature.features
        self.gives_batch_first = stack.batch_first and index == stack.layers - 1
        self.products, self.saved_offsets = Products(types, self.signature), saved_offsets(stack)[index]
        names = stack.weight_names
        start, end = (each * stack.directions * len(names) for each in (index, index + 1))
        fields = {name: slice(start + offset, end, len(names)) for offset, name in enumerate(names)}
        self._matrices = [field for name, field in fields.items() if name.startswith("w_")]
        # Makes the kernels' `Weights` from the addresses of the stack's. Absent ones are ignored.
        self.pick = itemgetter(*[fields.get(name, 0) for name in Weights._fields])

    def saved_addresses(self, start: int, rows: int) -> tuple[int, ...]:
        halves, floats, operand, unprojected = self.saved_offsets
        return start + rows * halves, start + rows * floats, start + rows * operand, start + rows * unprojected

    def w_ih(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """Out of the stack's weights, for each direction."""
        return weights[self._matrices[0]]

    def matrices(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """Likewise W_ih, then W_hh, then any W_hr."""
        return [each for field in self._matrices for each in weights[field]]


class Scratch(NamedTuple):
    """A time loop's own memory, in 32-bit words."""

    words: int
    cleared: int  # how many of them, from the first, must start as zeros


class Schedule(NamedTuple):
    """What follows from the batch size too."""

    loops: Any  # ResidentLoops or StreamedLoops
    grid: tuple[int, int]
    single_step: tuple[int, int] | None  # the grid of the launch that is a layer's whole forward pass, if there is one
    state_shapes: list[tuple[int, ...]]
    forward_scratch: Scratch
    backward_scratch: Scratch
    vector_rows: int  # of `Gradients.vectors`
    vector_words: int
    large_products: list[LargeProducts]  # of each layer
    forward_wavefront: Wavefront | None = None  # which then has the scratch memory, and launches the time loops
    backward_wavefront: Wavefront | None = None


class Stack:
    """Make it with the signature's device current. Its kernels are compiled when they are first launched."""

    def __init__(self, signature: Signature, driver: Any) -> None:
        s, self.types = signature, Types(signature)
        self.layers = [Layer(self.types, index) for index in range(s.layers)]
        self.outputs, self.saved_row_bytes, self.reads_output = output_buffers(s), saved_row_bytes(s), reads_output(s)
        self.alignment, self.input_vector = self.types.alignment, self.types.input_vector
        self.output_row, units = s.directions * s.width, s.directions * s.hidden
        self.projected_row, self.slots_row = s.cell.gates * units, s.cell.slots * units
        self.state_strides = [s.directions * width * s.state_dtype.itemsize for width in s.state_widths]
        self.no_states, self.no_weights = (0,) * s.cell.states, (0,) * len(s.weight_shapes())
        self.weight_bytes = [prod(shape) * s.weight_dtype.itemsize for shape in s.weight_shapes()]
        self.current_stream, self.device_index = driver.get_current_stream, driver.get_current_device()
        self.schedule, self._large_products = lru_cache(256)(self._schedule), cache(self._make_large_products)
        self._loops: dict[Resident | Streamed, Any] = {}

    def _make_large_products(self, grouped: bool) -> list[LargeProducts]:
        s = self.types.signature
        return [LargeProducts(s, index, partial(prepare_list, s, grouped)) for index in range(s.layers)]

    def _schedule(self, batch: int) -> Schedule:
        s = self.types.signature
        plan = device.plan_for(s, batch)
        if plan.tiling not in self._loops:
            family: Any = ResidentLoops if isinstance(plan.tiling, Resident) else StreamedLoops
            family = WavefrontLoops if plan.layers > 1 else family
            self._loops[plan.tiling] = family(self.types, plan.tiling)
        loops = self._loops[plan.tiling]
        forward, backward = (Scratch(*loops.scratch_words(plan, batch, is_backward)) for is_backward in (False, True))
        single_step = (tile_count(loops.tiling, s.hidden, batch), s.directions) if plan.single_step else None
        vector_rows = loops.vector_rows(plan, batch)
        vector_words = cdiv(vector_rows * self.types.vector_row, 4) * 4  # so that a second layer's are aligned too
        sizes = (s.state_shapes(batch), forward, backward, vector_rows, vector_words)
        wavefronts = [Wavefront(loops, plan, batch, vector_words, each) for each in (False, True) if plan.layers > 1]
        return Schedule(loops, plan.grid, single_step, *sizes, self._large_products(plan.grouped), *wavefronts)
