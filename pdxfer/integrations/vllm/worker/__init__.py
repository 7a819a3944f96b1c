"""The connector in each of vLLM's workers. It moves the bytes that the scheduler names."""
