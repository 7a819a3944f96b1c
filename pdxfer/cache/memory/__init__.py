"""Memory on the host and on GPUs, its limits, and the copies between the two."""
