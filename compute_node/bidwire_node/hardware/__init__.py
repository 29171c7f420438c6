"""What the machine has: CPU, memory, disk and GPUs."""
