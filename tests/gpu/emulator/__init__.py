"""A FAKE GPU, so that the GPU tests also run on machines that have none. See fake_cuda.cpp."""
