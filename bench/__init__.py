"""The project's benchmarks and GPU checks. Run them from the checkout's root, as in `python -m bench.run`."""
