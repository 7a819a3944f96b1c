"""The native code under sanitizers, and the fuzzer of its parsers."""
