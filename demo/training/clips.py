"""Procedural clips: a coloured shape that crosses a dark frame."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

FRAMES = 17
SIDE = 128
RADIUS = 19.0
PIXELS_PER_FRAME = 3.0
BACKGROUND = (0.10, 0.11, 0.16)
COLOURS = {
    "red": (0.92, 0.16, 0.14),
    "orange": (0.98, 0.55, 0.10),
    "yellow": (0.96, 0.92, 0.20),
    "green": (0.18, 0.80, 0.28),
    "blue": (0.18, 0.45, 0.98),
    "purple": (0.72, 0.25, 0.90),
}
SHAPES = ("ball", "square", "triangle")
DIRECTIONS = {"left": (-1.0, 0.0), "right": (1.0, 0.0), "up": (0.0, -1.0), "down": (0.0, 1.0)}
SCENES = list(itertools.product(COLOURS, SHAPES, DIRECTIONS))
# Where the shape is at mid-clip, from the frame's centre: along its motion, then across it.
PLACEMENTS = list(itertools.product(range(-16, 17, 8), range(-40, 41, 8)))


@dataclass(frozen=True)
class Painter:
    """Draws batches of clips, [batch, 3, frames, height, width] in [-1, 1], on one device."""

    background: Tensor
    colour: Tensor
    shape: Tensor
    direction: Tensor

    @staticmethod
    def on(device: torch.device) -> "Painter":
        return Painter(
            torch.tensor(BACKGROUND, device=device).view(1, 3, 1, 1, 1) * 2 - 1,
            torch.tensor([COLOURS[colour] for colour, _, _ in SCENES], device=device) * 2 - 1,
            torch.tensor([SHAPES.index(shape) for _, shape, _ in SCENES], device=device),
            torch.tensor([DIRECTIONS[way] for _, _, way in SCENES], device=device),
        )

    def placements(self, scene: int) -> Tensor:
        """Every clip that the denoiser may make for one scene."""
        along, across = torch.tensor(PLACEMENTS, device=self.colour.device).float().T[..., None]
        direction = self.direction[scene]
        centres = along * direction + across * direction.flip(0)
        scenes = torch.full((len(PLACEMENTS),), scene, device=centres.device)
        return self.paint(self.background, scenes, centres)

    def crowded(self, batch: int) -> Tensor:
        """Clips of three shapes anywhere: more edges a step for the autoencoder to learn from."""
        device, clips = self.colour.device, self.background
        for _ in range(3):
            scenes = torch.randint(len(SCENES), (batch,), device=device)
            clips = self.paint(clips, scenes, (torch.rand(batch, 2, device=device) - 0.5) * SIDE)
        return clips

    def paint(self, canvas: Tensor, scenes: Tensor, centres: Tensor) -> Tensor:
        travelled = (torch.arange(FRAMES, device=scenes.device) - FRAMES // 2) * PIXELS_PER_FRAME
        path = centres[..., None] + self.direction[scenes][..., None] * travelled
        pixels = torch.arange(SIDE, device=scenes.device) - (SIDE - 1) / 2
        x = pixels - path[:, 0, :, None, None]
        y = pixels[:, None] - path[:, 1, :, None, None]
        ball = torch.hypot(x, y) - RADIUS
        square = torch.maximum(x.abs(), y.abs()) - 0.88 * RADIUS
        triangle = torch.maximum(0.866 * x.abs() - 0.5 * (y + 1.1 * RADIUS), y - 0.9 * RADIUS)
        shape = self.shape[scenes].view(-1, 1, 1, 1)
        distance = torch.where(shape == 0, ball, torch.where(shape == 1, square, triangle))
        cover = (0.5 - distance / 1.5).clamp(0, 1)[:, None]
        return canvas + cover * (self.colour[scenes].view(-1, 3, 1, 1, 1) - canvas)
