"""Plain PyTorch for the kernels that the other families of target call on a CPU."""
