"""The code that chooses a job's devices, starts its ranks and watches them."""
