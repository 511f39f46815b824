"""Stands in for SGLang's compiled kernels, where they are not installed.

Any name imports, and any call raises, so nothing runs in a kernel's place.
"""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not installed")

    return missing
