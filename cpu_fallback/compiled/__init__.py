"""Target `cpu`: Numba."""
