"""The connector in each of vLLM's workers. It obeys the scheduler's commands, and never waits."""
