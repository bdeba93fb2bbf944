"""A test double of pycuda."""
