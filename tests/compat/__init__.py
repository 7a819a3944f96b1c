"""The current code beside the last release, which `make compat-check` builds from git."""
