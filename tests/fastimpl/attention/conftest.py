from tests.fastimpl.kernels.conftest import device, dirty_memory, each_device

__all__ = ["device", "dirty_memory", "each_device"]
