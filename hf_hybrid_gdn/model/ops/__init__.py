"""Functions of tensors. Each operation has a folder, with its PyTorch reference beside its kernels."""
