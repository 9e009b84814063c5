"""Triton kernels. Their Python source runs on CPU tensors, in the place of the compiled code."""
