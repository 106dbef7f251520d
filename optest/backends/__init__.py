"""Other frameworks' functions as kernels over NumPy arrays. No framework is imported until it is used."""

from optest.backends.devices import device_of
from optest.backends.implementations import implementation_kernel, unavailable

__all__ = ["device_of", "implementation_kernel", "unavailable"]
