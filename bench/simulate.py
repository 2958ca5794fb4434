"""`lstm-triton` with its kernels on the simulator, as in `python -m bench.simulate check --only lstm-cell`."""

from lstm_triton.cli import main

from . import rows

if __name__ == "__main__":
    with rows.simulated():
        main()
