"""All that the kernels can work out from a signature: plans, compiled kernels, sizes, offsets. It holds no tensor."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from ..call import Signature
from ..definitions.cell import Weights
from . import device
from .buffers import output_buffers, reads_output, saved_buffers, saved_offsets, saved_row_bytes
from .plan import Resident, Streamed, cdiv, tile_count
from .products.launcher import Products, RunProducts, runner_of_lists
from .resident.launcher import ResidentLoops
from .resident.wavefront.launcher import Wavefront, WavefrontLoops
from .step.arguments import Types
from .streamed.launcher import StreamedLoops


class Layer:
    def __init__(self, types: Types, index: int) -> None:
        stack = types.signature
        self.index, self.signature = index, stack.of_layer(index)
        self.features = self.signature.features
        self.takes_batch_first = stack.batch_first and index == 0
        self.gives_batch_first = stack.batch_first and index == stack.layers - 1
        self.products, self.saved_offsets = Products(types, self.signature), saved_offsets(stack)[index]
        self.saved_buffers, names = saved_buffers(self.signature), stack.weight_names
        start, end = (each * stack.directions * len(names) for each in (index, index + 1))
        fields = [slice(start + names.index(name), end, len(names)) if name in names else 0 for name in Weights._fields]
        # Makes the kernels' `Weights` from the addresses of the stack's. Absent ones are ignored.
        self.pick = itemgetter(*fields)

    def saved_addresses(self, start: int, rows: int) -> tuple[int, ...]:
        halves, floats, operand, unprojected = self.saved_offsets
        return start + rows * halves, start + rows * floats, start + rows * operand, start + rows * unprojected

    def saved_tensor(self, saved: Tensor, name: str, rows: int) -> Tensor | None:
        """One field of `Saved`, as a view, if the layer has it."""
        buffer, start = getattr(self.saved_buffers, name), rows * getattr(self.saved_offsets, name)
        return buffer and saved[start : start + rows * buffer.row_bytes].view(buffer.dtype)

    def time_major(self, x: Tensor) -> Tensor:
        """Its input, or the gradient of that."""
        return x.transpose(0, 1) if self.takes_batch_first else x

    def own(self, weights: Sequence[Tensor]) -> Weights:
        """Out of the stack's weights. Each field has a tensor for each direction."""
        return Weights._make(self.pick(weights))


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
    run_products: RunProducts  # of a large call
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
        self.schedule = lru_cache(256)(self._schedule)
        self._loops: dict[Resident | Streamed, Any] = {}

    def _schedule(self, batch: int) -> Schedule:
        s = self.types.signature
        plan = device.plan_for(s, batch)
        if plan.tiling not in self._loops:
            family: Any = ResidentLoops if isinstance(plan.tiling, Resident) else StreamedLoops
            self._loops[plan.tiling] = (WavefrontLoops if plan.layers > 1 else family)(self.types, plan.tiling)
        loops = self._loops[plan.tiling]
        forward, backward = (Scratch(*loops.scratch_words(plan, batch, is_backward)) for is_backward in (False, True))
        single_step = (tile_count(loops.tiling, s.hidden, batch), s.directions) if plan.single_step else None
        vector_rows = loops.vector_rows(plan, batch)
        vector_words = cdiv(vector_rows * self.types.vector_row, 4) * 4  # so that a second layer's are aligned too
        sizes = (s.state_shapes(batch), forward, backward, vector_rows, vector_words)
        wavefronts = [Wavefront(loops, plan, batch, vector_words, each) for each in (False, True) if plan.layers > 1]
        return Schedule(loops, plan.grid, single_step, *sizes, runner_of_lists(s, plan), *wavefronts)
