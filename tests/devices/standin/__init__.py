"""A stand-in for CUDA: `machine` is the hardware, and `cupy_api` and `torch_api` are ways to reach it."""
