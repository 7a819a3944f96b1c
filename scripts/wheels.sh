#!/usr/bin/env bash
# Builds the sdist of the last commit, and from it the manylinux wheels, into dist/.
# `make wheels` first fetches the compilers and the Pythons into build/conda.
set -euo pipefail
cd "$(dirname "$0")/.."
conda=$PWD/build/conda work=$PWD/build/wheels dist=$PWD/dist
machine=$(uname -m)
compiler=$machine-conda-linux-gnu

rm -rf "$work" "$dist" && mkdir -p "$work/commit" "$work/source"
# From the commit and then from its sdist, so that no stray file can make up for a missing one.
git archive HEAD | tar -x -C "$work/commit"
build() { "$conda/python$1/bin/python" -m build --quiet --no-isolation "${@:2}"; }
build 3.11 --sdist --outdir "$dist" "$work/commit"
tar -xf "$dist"/*.tar.gz -C "$work/source" --strip-components 1

export PATH=$conda/compilers/bin:$conda/python3.11/bin:$PATH
export CUDA_HOME=$conda/compilers NVCC_CCBIN=$compiler-g++ PDXFER_CUDA=1
export CC="ccache $compiler-gcc" CXX="ccache $compiler-g++" CCACHE_NOHASHDIR=1
# GCC's built-in rules replace conda's, which would leave this folder in each module's search path.
"$compiler-gcc" -dumpspecs >"$work/specs"
export LDSHARED="$compiler-gcc -shared -specs=$work/specs"
# The C++ library of a system as old as glibc 2.28 lacks C++20, so each module has its own, hidden.
echo '{ global: PyInit_*; local: *; };' >"$work/exports"
export LDCXXSHARED="$compiler-g++ -shared -specs=$work/specs -pthread -ldl -lrt -static-libstdc++"
LDCXXSHARED+=" -Wl,--version-script=$work/exports"
# A domain keeps the nanobind modules of other packages from sharing code with that C++ library.
export CXXFLAGS="-fPIC -DNB_DOMAIN=pdxfer"

# The second wheel keeps to the stable ABI, and so serves every later Python too.
for python in 3.11 3.12; do
  build "$python" --wheel --outdir "$work/built" "$work/source"
done
for wheel in "$work"/built/*.whl; do
  # Where nvcc fails, the build goes on without the kernels.
  python -m zipfile --list "$wheel" | grep 'pdxfer/_cuda\..*so '
done
# This refuses a wheel that needs anything newer. libucp.so.0 is the system's UCX, which is optional.
auditwheel repair --plat "manylinux_2_28_$machine" --only-plat --exclude libucp.so.0 \
  --wheel-dir "$dist" "$work"/built/*.whl
abi3audit --strict --summary "$dist"/*abi3*.whl
ls -1 "$dist"
