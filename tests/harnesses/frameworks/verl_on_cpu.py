"""A CPU for verl, through its own interface for platforms. Name it in VERL_USE_EXTERNAL_MODULES."""

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform


class Cpu(PlatformCUDA):
    device_name = "cpu"
    device_module = torch.cpu

    def current_device(self):
        return torch.device("cpu")

    def communication_backend_name(self):
        return "gloo"


torch.cpu.empty_cache = lambda: None
set_platform(Cpu())
