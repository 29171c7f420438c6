"""A node's GPUs: declared by its owner, or detected through NVML."""
