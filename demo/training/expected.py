"""Writes diffusers' FP32 output for one prompt of a checkpoint, which the tests compare with ours."""

import argparse
from pathlib import Path

import torch
from safetensors.torch import save_file

import autoencoder
import denoiser
import text
from checkpoint import Checkpoint
from clips import FRAMES, SIDE

PROMPT = "a green triangle moving up"
SEED = 40
# Coprime with the frame's side, so the samples cover every row, column and phase.
VIDEO_STRIDE = 37


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()

    model = Checkpoint.read(args.checkpoint)
    embeds = text.embed(model.tokenizer, model.encoder, PROMPT, text.PADDED_TOKENS)
    shape = (1, autoencoder.CHANNELS, FRAMES // 4 + 1, SIDE // 8, SIDE // 8)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(SEED))
    latent = denoiser.sample(model.semantic, model.detail, noise, embeds[None])
    samples = autoencoder.decode(model.vae, latent).flatten()[::VIDEO_STRIDE].clone()
    save_file({"latent": latent, "video_samples": samples}, args.output)


if __name__ == "__main__":
    main()
