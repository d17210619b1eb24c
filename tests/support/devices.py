"""Stand-ins for a GPU. On both, a stray CPU tensor raises, and so does reading a value, which would be a wait."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode


@contextmanager
def on_fake_cuda(networks, dtype):
    """Moves the networks to fake CUDA tensors, and turns CUDA's own autocast on."""
    if torch.__version__ < "2.14":
        pytest.skip("older torch wants a driver for fake CUDA tensors")
    with FakeTensorMode(allow_non_fake_inputs=True):
        for layer in {layer for network in networks for layer in network.modules()}:
            for name, weight in layer._parameters.items():
                if weight is not None:
                    layer._parameters[name] = torch.nn.Parameter(fake(weight), weight.requires_grad)
            layer._buffers.update({name: fake(each) for name, each in layer._buffers.items() if each is not None})
        with mock.patch("torch.cuda.is_available", return_value=True), mock.patch("torch.cuda.is_bf16_supported"):
            autocast = torch.autocast("cuda", dtype)
        with autocast:
            yield


def fake(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")


class Reads(TorchDispatchMode):
    """Counts the times that the host reads a tensor's value."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += operation is torch.ops.aten._local_scalar_dense.default
        return operation(*args, **(kwargs or {}))
