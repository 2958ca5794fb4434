"""Blocks and warps, interleaved in a seeded random order."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, product

import numpy as np

from . import isa
from .assemble import Binary
from .interpreter import run_warp
from .isa import Stop
from .memory import BYTE

IDLE_ROUNDS = 200  # this many scheduler rounds with no global store count as a deadlock
POLLS_A_TURN = 8  # a block gives way after this many barriers that follow a poll: it may be spinning as a whole
COPIES_IN_FLIGHT = 1 << 14


class KernelFault(RuntimeError):
    """The kernel did what a GPU would answer with an error, a hang or garbage."""


class Cluster:
    """Blocks that run together, and can reach each other's shared memory. By default each block is its own."""

    def __init__(self, blocks: int, shared_bytes: int) -> None:
        self.shared, self.arrivals = np.zeros((blocks, shared_bytes, 3), np.int32), 0
        self.poison(slice(None))

    def poison(self, blocks: int | slice) -> None:
        self.shared[blocks, 0::2, BYTE], self.shared[blocks, 1::2, BYTE] = isa.POISON & 255, isa.POISON >> 8 & 255

    def barrier(self) -> Iterator[bool]:
        """Gives way until every block has come."""
        everyone = (self.arrivals // len(self.shared) + 1) * len(self.shared)
        self.arrivals += 1
        while self.arrivals < everyone:
            yield False


@dataclass
class Launch:
    binary: Binary
    grid: tuple[int, int, int]
    warps: int
    shared_bytes: int
    parameters: dict[str, int]
    spans: np.ndarray  # [n, 2]: the host address ranges that the kernel may touch
    rng: random.Random
    cluster_blocks: int = 1

    def _registers(self, block: tuple[int, ...]) -> np.ndarray:
        registers = np.tile(self.binary.initial[None, :, None], (self.warps, 1, 32))
        threads = np.arange(32 * self.warps).reshape(-1, 32)
        known = self.parameters | {"%tid.x": threads, "%laneid": threads % 32, "%ntid.x": threads.size}
        known["%dynamic_smem_size"] = self.shared_bytes
        for axis, at, size in zip("xyz", block, self.grid, strict=True):
            known |= {f"%ctaid.{axis}": at, f"%nctaid.{axis}": size}
        for name in known.keys() & self.binary.slots.keys():
            registers[:, self.binary.slots[name]] = known[name]
        return registers

    def _run_block(self, block: tuple[int, ...], cluster: Cluster) -> Iterator[bool]:
        """Run each warp as far as it can go. Yields whether the block stored since it last gave way.

        The block gives way only at a poll or an atomic, and not at each, so that a missing wait shows. At an atomic
        its other warps stay behind, so that a missing block barrier before a signal shows too.
        """
        registers, scratch = self._registers(block), np.empty((24, 32))
        states = np.zeros((self.warps, isa.LANE_PCS + 32), np.int64)
        states[:, isa.WARP], states[:, isa.EPOCH] = range(self.warps), 1
        rank = block[0] % self.cluster_blocks
        memories = (cluster.shared[rank], cluster.shared, self.spans)
        copies = np.empty((self.warps, COPIES_IN_FLIGHT, 5), np.int64)
        ready, at_barrier, polls = list(range(self.warps)), [], 0
        while ready:
            self.rng.shuffle(ready)
            polling = []
            for w in ready:
                stop = run_warp(self.binary.code, registers[w], states[w], *memories, copies[w], scratch)
                if stop >= Stop.trap:
                    ins = self.binary.program.instructions[states[w, isa.FAULT_AT]]
                    raise KernelFault(f"{Stop(stop).name}: `{ins.text}` at {ins.source_line}")
                if stop == Stop.signal:
                    states[w, isa.STORED] = 1
                    while self.rng.random() < 0.5:
                        yield True
                if stop != Stop.exit:
                    (at_barrier if stop == Stop.barrier else polling).append(w)
            ready = polling
            if not ready:
                ready, at_barrier = at_barrier, []
                if ready and states[ready[0], isa.FOR_CLUSTER]:
                    yield from cluster.barrier()
                polls += bool(states[:, isa.POLLED].any())
                states[:, isa.POLLED] = 0
            if polls == POLLS_A_TURN or (polling and self.rng.random() < 0.5):
                yield bool(states[:, isa.STORED].any())
                states[:, isa.STORED], polls = 0, 0
        cluster.poison(rank)

    def _blocks(self) -> Iterator[Iterator[bool]]:
        for z, y, x in product(*map(range, self.grid[::-1])):
            if x % self.cluster_blocks == 0:
                cluster = Cluster(self.cluster_blocks, self.shared_bytes)
            yield self._run_block((x, y, z), cluster)

    def run(self, resident: int) -> None:
        """Run the grid with at most `resident` blocks alive at a time."""
        queue = self._blocks()
        blocks: list[Iterator[bool]] = []
        idle = 0
        while blocks := blocks + list(islice(queue, resident - len(blocks))):
            self.rng.shuffle(blocks)
            progress = [next(block, None) for block in blocks]
            blocks = [block for block, stored in zip(blocks, progress, strict=True) if stored is not None]
            idle = idle + 1 if all(stored is False for stored in progress) else 0
            if idle > IDLE_ROUNDS:
                raise KernelFault("deadlock: the resident blocks keep looping and none stores")
