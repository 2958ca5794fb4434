"""What the kernel families share: their arguments, addressing, and all of a step but its matmul."""
