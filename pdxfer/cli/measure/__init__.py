"""The transfer benchmark: its workloads, and its two processes."""
