"""A STAND-IN for SGLang's kernels, which have no build for CPUs on PyPI. It computes nothing.

Every name and submodule can be imported, and any call raises. The servers of `make sglang-check`
use torch's own operations, so a call means that a check has left the paths that can run here.
"""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec

__version__ = "0.4.12"
__path__ = []


class MissingKernel:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return MissingKernel(f"{self._name}.{attribute}")

    def __call__(self, *_, **__):
        raise NotImplementedError(f"{self._name} was called, and this sgl_kernel is a stand-in.")


class Submodules(MetaPathFinder, Loader):
    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.startswith("sgl_kernel.") else None

    def exec_module(self, module):
        module.__getattr__ = MissingKernel(module.__name__).__getattr__


__getattr__ = MissingKernel(__name__).__getattr__
sys.meta_path.append(Submodules())
