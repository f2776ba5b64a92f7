"""The built-in MLP, small ResNet, CycleGAN generator and transformer block.

They are plain single-device code. The language models are in language.py.
"""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def mlp(inputs: int = 784, hidden: int = 256, classes: int = 10) -> nn.Sequential:
    layers = {
        "fc1": nn.Linear(inputs, hidden),
        "relu": nn.ReLU(),
        "fc2": nn.Linear(hidden, classes),
    }
    return nn.Sequential(OrderedDict(layers))


def resnet_small(classes: int = 10) -> nn.Sequential:
    """Build a network with a ResNet's layout and names, at a size that suits tests."""
    from torchvision.models.resnet import BasicBlock

    layers = OrderedDict[str, nn.Module](
        conv1=nn.Conv2d(3, 8, kernel_size=3, stride=2, padding=1, bias=False),
        bn1=nn.BatchNorm2d(8),
        relu=nn.ReLU(inplace=True),
    )
    for stage, in_width in enumerate((8, 16, 24, 32), start=1):
        out_width = in_width + 8
        stride = 2 if stage in (2, 3) else 1
        shortcut = nn.Sequential(
            nn.Conv2d(in_width, out_width, kernel_size=1, stride=stride, bias=False),
            nn.BatchNorm2d(out_width),
        )
        layers[f"layer{stage}"] = nn.Sequential(BasicBlock(in_width, out_width, stride, shortcut))
    layers.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(40, classes))
    return nn.Sequential(layers)


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.ReflectionPad2d(1),
            *_conv_norm_relu(nn.Conv2d(width, width, 3)),
            nn.ReflectionPad2d(1),
            nn.Conv2d(width, width, 3),
            nn.InstanceNorm2d(width),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


def cyclegan(filters: int = 64, blocks: int = 9) -> nn.Sequential:
    """Build the ResNet generator of CycleGAN (Zhu et al., 2017)."""
    downsampling: list[nn.Module] = []
    for width in (filters, 2 * filters):
        conv = nn.Conv2d(width, 2 * width, kernel_size=3, stride=2, padding=1)
        downsampling += _conv_norm_relu(conv)

    upsampling: list[nn.Module] = []
    for width in (2 * filters, filters):
        transposed_conv = nn.ConvTranspose2d(
            2 * width, width, kernel_size=3, stride=2, padding=1, output_padding=1
        )
        upsampling += _conv_norm_relu(transposed_conv)

    parts: dict[str, Sequence[nn.Module]] = {
        "stem": [nn.ReflectionPad2d(3), *_conv_norm_relu(nn.Conv2d(3, filters, kernel_size=7))],
        "down": downsampling,
        "blocks": [Residual(4 * filters) for _ in range(blocks)],
        "up": upsampling,
        "head": [nn.ReflectionPad2d(3), nn.Conv2d(filters, 3, kernel_size=7), nn.Tanh()],
    }
    return nn.Sequential(OrderedDict((name, nn.Sequential(*part)) for name, part in parts.items()))


def _conv_norm_relu(conv: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
    return [conv, nn.InstanceNorm2d(conv.out_channels), nn.ReLU(inplace=True)]


class Attention(nn.Module):
    """Causal self-attention over (batch, tokens, width).

    The outputs of `qkv` are laid out head by head, so tensor parallelism can give a rank any range
    of whole heads. For that reason, `forward` takes the number of heads from those outputs' width.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"a width of {width} does not divide into {heads} heads")
        self.heads = heads
        self.head_width = width // heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        # (batch, tokens, heads, 3, head_width), then three of (batch, heads, tokens, head_width)
        qkv = self.qkv(x).unflatten(-1, (-1, 3, self.head_width))
        q, k, v = torch.permute(qkv, (3, 0, 2, 1, 4)).unbind()
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(attended.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.gelu = nn.GELU()
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.gelu(self.up(x)))


class TransformerBlock(nn.Module):
    def __init__(self, width: int = 768, heads: int = 12) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = FeedForward(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))
