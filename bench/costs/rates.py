"""What the estimate assumes of an H100, beside the constants of `loop_model.py`. Times are in microseconds."""

SMS, REGISTERS_OF_SM, SHARED_BYTES_OF_SM, L2_BYTES = 132, 65536, 227 * 1024, 50 * 2**20
HBM_BYTES_PER_MICROSECOND = 2.8e6
LOOP_LAUNCH, PRODUCT_LAUNCH = 8, 4  # a time loop also loads its weights and states before its first step
GRID_BARRIER = 1.2
# A resident loop's time on an H200 over the model's, as the mean of the benchmark's rows.
ONE_BLOCK_FACTOR, SEVERAL_BLOCKS_FACTOR = 1.1, 1.3

# cuBLAS's operations in a microsecond. In TF32 an H200 averaged this over a large layer's three products.
# Exact float32 cannot use the tensor cores: the data sheet gives it 67e6.
HALF_RATE, TF32_RATE, EXACT_RATE = 650e6, 240e6, 50e6
# In TF32 where the rows of a matrix are not whole 16 bytes, fitted to an H200 at widths of 650 and 1150.
UNALIGNED_LAUNCH, UNALIGNED_RATE = 25, 120e6
