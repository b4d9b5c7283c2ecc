"""timm's published resnet18, in channels-last."""

from collections import OrderedDict

import pytest
import safetensors.torch
import torch
from torch import nn

from streamblob.torch import load_module

pytestmark = pytest.mark.hub


class Block(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        stride = width // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        shortcut = nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential(*shortcut if stride > 1 else ())

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18():
    layers = OrderedDict(
        conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(64),
        act=nn.ReLU(),
        pool=nn.MaxPool2d(3, 2, 1),
    )
    for number, width in enumerate([64, 128, 256, 512], 1):
        layers[f"layer{number}"] = nn.Sequential(Block(max(64, width // 2), width), Block(width, width))
    layers.update(mean=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten(), fc=nn.Linear(512, 1000))
    return nn.Sequential(layers)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_outputs_equal_load_state_dicts(hub_model, device):
    expected = resnet18().to(memory_format=torch.channels_last).eval()
    folder = hub_model("timm/resnet18.a1_in1k")
    expected.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
    with torch.device(device):
        model = resnet18().to(memory_format=torch.channels_last).eval()
    load_module(model, folder)
    images = torch.rand(1, 3, 64, 64).to(memory_format=torch.channels_last)
    assert model.conv1.weight.stride() == expected.conv1.weight.stride() == (147, 1, 21, 3)
    with torch.no_grad():
        assert torch.equal(model(images), expected(images))
