"""ResNet-18 (He et al. 2016) under timm's parameter names, so that its weights load without it."""

import torch
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, inputs: int, channels: int) -> None:
        super().__init__()
        stride = channels // inputs
        self.conv1 = nn.Conv2d(inputs, channels, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(channels, channels, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(channels), nn.BatchNorm2d(channels)
        shortcut = nn.Conv2d(inputs, channels, 1, stride, bias=False), nn.BatchNorm2d(channels)
        self.downsample = nn.Sequential(*shortcut[: 2 * (stride > 1)])

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.bn1(self.conv1(x)).relu_()
        return self.bn2(self.conv2(hidden)).add_(self.downsample(x)).relu_()


class ResNet18(nn.Module):
    """Takes grey images in [0, 1], which it enlarges to `size` and colours as ImageNet's."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(64, channels // 2), channels), Block(channels, channels))
            for channels in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def features(self, x: Tensor) -> Tensor:
        mean, sd = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        x = (nn.functional.interpolate(x, self.size, mode="bilinear") - mean) / sd
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        return self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3))

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.features(x))


def with_new_head(weights: dict[str, Tensor], size: int, classes: int) -> ResNet18:
    """Freeze the pretrained layers, under a last layer of zeros."""
    module = ResNet18(size)
    module.load_state_dict(weights)
    module.requires_grad_(False).fc = nn.Linear(512, classes)
    for each in module.fc.parameters():
        nn.init.zeros_(each)
    return module.eval()
