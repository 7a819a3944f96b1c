#include "cuda/kernel.h"

namespace pdxfer::cuda {
namespace {

template <uint32_t kUnroll>
__global__ void __launch_bounds__(kMostBlockThreads, 1)
    copy_kernel(const __grid_constant__ Launch launch) {
  const uint32_t block_warps = blockDim.x / kWarp;
  // The shuffle shows the compiler that a warp never parts, which makes the later ones cheap.
  const uint32_t warp = __shfl_sync(~0u, blockIdx.x * block_warps + threadIdx.x / kWarp, 0);
  copy_tiles<kUnroll>(launch, warp, gridDim.x * block_warps,
                      [](auto work) { work(threadIdx.x % kWarp); });
}

}  // namespace

cudaError_t launch_copy(const Launch& launch, uint32_t blocks, uint32_t block_threads,
                        uint32_t unroll, cudaStream_t stream) {
  const auto kernel = unroll == 1   ? copy_kernel<1>
                      : unroll == 2 ? copy_kernel<2>
                      : unroll == 4 ? copy_kernel<4>
                                    : copy_kernel<8>;
  void* arguments[] = {const_cast<Launch*>(&launch)};
  return cudaLaunchKernel(kernel, blocks, block_threads, arguments, 0, stream);
}

}  // namespace pdxfer::cuda
