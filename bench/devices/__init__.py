"""Run one batch: on the CPU, on CUDA or on a simulated device."""
