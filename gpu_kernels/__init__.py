"""Target `cuda`: RawKernels in `.cu` files, with a launcher beside each."""
