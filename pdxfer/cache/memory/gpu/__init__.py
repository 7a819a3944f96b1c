"""What only a pool on an NVIDIA GPU needs."""
