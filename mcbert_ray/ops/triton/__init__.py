"""GPU kernels, one module per operation. They are deterministic: no kernel uses atomics or autotuning."""
