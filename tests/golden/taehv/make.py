"""Writes `taehv.safetensors`: a narrow TAEHV with seeded weights, a latent, and its video.

The network is written in PyTorch from the description of `taew2_1`, whose widths are
256, 128, 64 and 64. Run it with torch and safetensors installed.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

WIDTHS = (10, 8, 6, 5)
DROPPED_FRAMES = 3


def conv(inputs: int, outputs: int, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias)


class Clamp(nn.Module):
    def forward(self, frames: Tensor) -> Tensor:
        return 3 * torch.tanh(frames / 3)


class MemoryBlock(nn.Module):
    """A residual block that also sees its input from the frame before."""

    def __init__(self, width: int) -> None:
        super().__init__()
        first, second, third = (
            conv(2 * width, width),
            conv(width, width),
            conv(width, width),
        )
        self.conv = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third)

    def forward(self, frames: Tensor) -> Tensor:
        past = torch.cat([torch.zeros_like(frames[:1]), frames[:-1]])
        return torch.relu(self.conv(torch.cat([frames, past], 1)) + frames)


class Grow(nn.Module):
    """Makes `stride` frames of each. It stores rows for two, and uses the last."""

    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        self.rows = stride * width
        self.conv = nn.Conv2d(width, 2 * width, 1, bias=False)

    def forward(self, frames: Tensor) -> Tensor:
        grown: Tensor = self.conv(frames)
        return grown[:, -self.rows :].reshape(-1, *frames.shape[1:])


def decoder() -> nn.Sequential:
    layers: list[nn.Module] = [Clamp(), conv(16, WIDTHS[0]), nn.ReLU()]
    for width, narrower, stride in zip(WIDTHS, WIDTHS[1:], (1, 2, 2), strict=False):
        layers += [MemoryBlock(width) for _ in range(3)]
        layers += [
            nn.Upsample(scale_factor=2),
            Grow(width, stride),
            conv(width, narrower, False),
        ]
    return nn.Sequential(*layers, nn.ReLU(), conv(WIDTHS[-1], 3))


@torch.no_grad()
def main() -> None:
    torch.manual_seed(7)
    network = decoder()
    for parameter in network.parameters():
        deviation = parameter[0].numel() ** -0.5 if parameter.dim() > 1 else 0.1
        parameter.copy_((torch.randn_like(parameter) * deviation).half())
    latent = 2 * torch.randn(1, 16, 2, 2, 4)
    frames = latent[0].transpose(0, 1)
    # Centre the picture, so that the clamp hides little.
    weight, bias = list(network.parameters())[-2:]
    weight.copy_(
        (weight * 0.2 / network(frames).std((0, 2, 3)).view(3, 1, 1, 1)).half()
    )
    bias.copy_((bias + 0.5 - network(frames).mean((0, 2, 3))).half())

    pictures = network(frames)[DROPPED_FRAMES:].clamp(0, 1)
    tensors = {
        f"decoder.{name}": value.half() for name, value in network.state_dict().items()
    }
    tensors["latent"] = latent
    tensors["video"] = (2 * pictures - 1).transpose(0, 1)[None].contiguous()
    save_file(tensors, Path(__file__).with_name("taehv.safetensors"))


if __name__ == "__main__":
    main()
