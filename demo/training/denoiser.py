"""The two experts, trained on their own six-step trajectories.

Each state's target is the clip of its scene that best explains it. Every batch holds trajectories
at all six steps and moves each one step on, so an expert learns to finish what it really started.
"""

import copy
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from peft import LoraConfig
from torch import Tensor, nn

import text
from fit import fit

TIMESTEPS = (1000, 992, 982, 949, 905, 810)
SEMANTIC_STEPS = 3
LORA_RANK = 16
LORA_SCALE = 2
CONTEXT_ROWS = 16
TRAJECTORIES_PER_STEP = 16


def build() -> WanTransformer3DModel:
    model = WanTransformer3DModel(num_attention_heads=2, num_layers=3, ffn_dim=512, text_dim=text.WIDTH)
    model.rope.float()
    return model


def detail_expert(semantic: WanTransformer3DModel) -> WanTransformer3DModel:
    """A copy whose LoRA, embedders and head can learn."""
    model = copy.deepcopy(semantic)
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    model.add_adapter(LoraConfig(r=LORA_RANK, lora_alpha=LORA_SCALE * LORA_RANK, target_modules=targets), "lora1")
    model.condition_embedder.requires_grad_(True)
    model.proj_out.requires_grad_(True)
    return model


def collapse_padding(model: WanTransformer3DModel) -> None:
    """Lets the last of CONTEXT_ROWS rows stand for all later padding rows, which are equal."""
    bias = torch.zeros(1, 1, 1, CONTEXT_ROWS, device=model.device)
    bias[..., -1] = math.log(text.PADDED_TOKENS - CONTEXT_ROWS + 1)

    def with_bias(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (inputs[0], inputs[1], bias, *inputs[3:])

    for block in model.blocks:
        block.attn2.register_forward_pre_hook(with_bias)


@torch.no_grad()
def sample(semantic: WanTransformer3DModel, detail: WanTransformer3DModel, latent: Tensor, embeds: Tensor) -> Tensor:
    sigmas = torch.tensor([*TIMESTEPS, 0], device=latent.device) / 1000
    for step in range(len(TIMESTEPS)):
        expert = semantic if step < SEMANTIC_STEPS else detail
        velocity = expert(latent, (1000 * sigmas[step]).expand(len(latent)), embeds).sample
        latent = latent + (sigmas[step + 1] - sigmas[step]) * velocity
    return latent


@dataclass
class Trajectories:
    """Samples in flight, ordered by step. All updates are in place, as a CUDA graph needs."""

    clips: Tensor
    embeds: Tensor

    def __post_init__(self) -> None:
        sigmas = torch.tensor([*TIMESTEPS, 0], device=self.clips.device) / 1000
        self.sigma = sigmas[:-1].repeat_interleave(TRAJECTORIES_PER_STEP).view(-1, 1, 1, 1, 1)
        self.delta = sigmas.diff().repeat_interleave(TRAJECTORIES_PER_STEP).view(-1, 1, 1, 1, 1)
        self.latent = torch.randn(len(self.sigma), *self.clips.shape[2:], device=sigmas.device)
        self.prompt = torch.randint(len(self.embeds), (len(self.sigma),), device=sigmas.device)
        self.energy = self.clips.flatten(2).square().sum(2)

    def predict(self, model: WanTransformer3DModel, rows: slice) -> Tensor:
        timestep = 1000 * self.sigma[rows].flatten()
        return model(self.latent[rows].clone(), timestep, self.embeds[self.prompt[rows]]).sample.float()

    def target(self) -> Tensor:
        """The velocity that leads straight to the likeliest clip."""
        scene = self.prompt // len(text.TEMPLATES)
        with torch.autocast(self.clips.device.type, enabled=False):
            overlap = (self.clips[scene].flatten(2) @ self.latent.flatten(1)[..., None])[..., 0]
        likelihood = overlap - (1 - self.sigma.view(-1, 1)) * self.energy[scene] / 2
        return (self.latent - self.clips[scene, likelihood.argmax(1)]) / self.sigma

    def advance(self, velocity: Tensor) -> None:
        """Takes one Euler step, and starts new trajectories in place of the finished ones."""
        fresh = slice(TRAJECTORIES_PER_STEP)
        self.latent.copy_((self.latent + self.delta * velocity.detach()).roll(TRAJECTORIES_PER_STEP, 0))
        self.latent[fresh].normal_()
        self.prompt.copy_(self.prompt.roll(TRAJECTORIES_PER_STEP))
        self.prompt[fresh].random_(len(self.embeds))


def train_semantic(model: WanTransformer3DModel, flight: Trajectories, steps: int) -> None:
    """Trains every weight on all six steps, following the target at first and then the model."""

    def loss_at(progress: Tensor) -> Tensor:
        velocity, target = flight.predict(model, slice(None)), flight.target()
        guided = torch.rand_like(flight.sigma) > progress / 0.3
        flight.advance(torch.where(guided, target, velocity))
        return F.mse_loss(velocity, target)

    matrices = {name: p for name, p in model.named_parameters() if name.startswith("blocks.") and p.ndim == 2}
    others = [p for name, p in model.named_parameters() if name not in matrices]
    optimisers = [
        torch.optim.Muon(matrices.values(), 2e-3, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 1e-3, (0.9, 0.98), weight_decay=0.0, fused=True),
    ]
    fit("semantic", loss_at, optimisers, steps, model.device)
    model.zero_grad()
    model.requires_grad_(False)


def train_detail(
    semantic: WanTransformer3DModel, detail: WanTransformer3DModel, flight: Trajectories, steps: int
) -> None:
    """Trains the detail expert's own weights on the last three steps."""
    first = SEMANTIC_STEPS * TRAJECTORIES_PER_STEP

    def loss_at(_: Tensor) -> Tensor:
        velocity, target = flight.predict(detail, slice(first, None)), flight.target()
        flight.advance(torch.cat([flight.predict(semantic, slice(first)), velocity]))
        return F.mse_loss(velocity, target[first:])

    own = [p for p in detail.parameters() if p.requires_grad]
    fit("detail", loss_at, [torch.optim.AdamW(own, 2e-4, (0.9, 0.98), fused=True)], steps, detail.device)
