"""The receiving role."""
