"""The parts of `bench.estimate`: what a call's work should cost on an H100. None of it is a measurement."""
