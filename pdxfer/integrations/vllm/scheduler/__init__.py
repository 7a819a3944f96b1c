"""The connector in vLLM's scheduler. It decides, and the workers move the bytes."""
