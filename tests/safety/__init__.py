"""The evidence for docs/guarantees.md."""
