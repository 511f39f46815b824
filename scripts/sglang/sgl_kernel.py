"""Stands in for SGLang's package of compiled kernels, in an environment that lacks it.

Any name or module in it imports, and any call raises, so nothing runs in a kernel's place.
"""

import sys
from importlib.machinery import ModuleSpec

__path__ = []


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel's {name} is not installed")

    return missing


class Submodules:
    def find_spec(self, name, path, target=None):
        # That one holds constants, and SGLang has its own for when it is missing.
        ours = name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type"
        return ModuleSpec(name, self, is_package=True) if ours else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(Submodules())
