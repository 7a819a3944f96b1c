"""The sending role."""
