"""Checking and timing a layer beside `torch.nn`: the code behind `lstm-triton bench`, the benchmarks and the tests."""
