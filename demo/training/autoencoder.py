"""A small Wan VAE."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import WanResample
from torch import Tensor

from clips import SCENES, Painter
from fit import fit

CHANNELS = 16
BATCH = 3
LATENT_NOISE = 0.1
# DCM's six noise levels are all above 0.8. Latents this much louder than the noise spread them from
# "nothing decided" to "almost done", which its real latents get from their far greater size.
LATENT_GAIN = 2.5


def train(painter: Painter, steps: int, device: torch.device) -> AutoencoderKLWan:
    vae = AutoencoderKLWan(base_dim=8, z_dim=CHANNELS).to(device)

    def loss_at(_: Tensor) -> Tensor:
        clips = painter.crowded(BATCH)
        latent = encode(vae, clips)
        decoded = vae.decoder(vae.post_quant_conv(latent + LATENT_NOISE * torch.randn_like(latent))).float()
        return F.mse_loss(decoded, clips) + 0.1 * F.l1_loss(decoded, clips) + 1e-3 * latent.square().mean()

    optimiser = torch.optim.AdamW(vae.parameters(), 3e-3, (0.9, 0.95), weight_decay=0.0, fused=True)
    with whole_clips(vae):
        fit("vae", loss_at, [optimiser], steps, device)
    vae.requires_grad_(False)
    # The second half of the encoder's output is the log variance of the noise it was trained with.
    vae.quant_conv.weight[CHANNELS:] = 0
    vae.quant_conv.bias[CHANNELS:] = 2 * math.log(LATENT_NOISE)
    return vae


@torch.no_grad()
def encode_scenes(vae: AutoencoderKLWan, painter: Painter) -> Tensor:
    """Every clip's normalised latent, [scene, placement, ...]. Stores the normalisation in `vae`."""
    with whole_clips(vae):
        latents = torch.stack([encode(vae, painter.placements(scene)) for scene in range(len(SCENES))])
    mean = latents.mean((0, 1, 3, 4, 5))
    latents -= mean.view(-1, 1, 1, 1)
    std = latents.std().item() / LATENT_GAIN
    vae.register_to_config(latents_mean=mean.tolist(), latents_std=[std] * CHANNELS)
    return latents / std


@torch.no_grad()
def decode(vae: AutoencoderKLWan, latent: Tensor) -> Tensor:
    mean, std = (latent.new_tensor(vae.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
    return vae.decode(latent * std + mean).sample


def encode(vae: AutoencoderKLWan, clips: Tensor) -> Tensor:
    return vae.quant_conv(vae.encoder(clips))[:, :CHANNELS].float()


@contextmanager
def whole_clips(vae: AutoencoderKLWan) -> Iterator[None]:
    """Runs all frames in one pass. Without its frame cache, diffusers skips resampling in time."""

    def double(layer: WanResample, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        first, rest = inputs[0][:, :, :1], inputs[0][:, :, 1:]
        pairs = torch.stack(layer.time_conv(rest).chunk(2, dim=1), dim=3)
        return (torch.cat([first, pairs.flatten(2, 3)], dim=2), *inputs[1:])

    def halve(layer: WanResample, _: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return torch.cat([output[:, :, :1], layer.time_conv(output)], dim=2)

    with ExitStack() as hooks:
        for layer in vae.modules():
            if isinstance(layer, WanResample) and layer.mode == "upsample3d":
                hooks.enter_context(layer.register_forward_pre_hook(double))
            elif isinstance(layer, WanResample) and layer.mode == "downsample3d":
                hooks.enter_context(layer.register_forward_hook(halve))
        yield
