"""From a cell written in PyTorch to the source of its kernels' formulas. Nothing here needs Triton.

watch.py         what the cell can read, so that a change is noticed, with `names.py` and `caches.py`
recording.py     one step on fake tensors -> `Value`s, each an ATen operator's result
lowering.py      the values that depend on the state -> `Node`s, each a vector with a number for every unit
program.py       the step's arguments in order, and `hoisting.py`, which computes them for all steps at once
derivatives.py   the gradient, as more nodes
passes.py        what each pass loads and stores, which `source.py` writes out
"""
