"""Trains the demo model and writes it in DCM-Wan2.1's layout."""

import argparse
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan

import autoencoder
import denoiser
import text
from checkpoint import Checkpoint
from clips import Painter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the checkpoint folder to write")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--vae", type=Path, help="a trained VAE's folder, to skip that stage")
    parser.add_argument("--vae-steps", type=int, default=2400)
    parser.add_argument("--semantic-steps", type=int, default=4500)
    parser.add_argument("--detail-steps", type=int, default=600)
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    painter = Painter.on(device)

    tokenizer = text.build_tokenizer()
    encoder = text.build_encoder(tokenizer)
    embeds = torch.stack([text.embed(tokenizer, encoder, prompt, denoiser.CONTEXT_ROWS) for prompt in text.PROMPTS])

    if args.vae:
        vae = AutoencoderKLWan.from_pretrained(args.vae, torch_dtype=torch.float32).to(device)
    else:
        vae = autoencoder.train(painter, args.vae_steps, device).bfloat16().float()
    flight = denoiser.Trajectories(autoencoder.encode_scenes(vae, painter), embeds.to(device))

    semantic = denoiser.build().to(device)
    denoiser.collapse_padding(semantic)
    denoiser.train_semantic(semantic, flight, args.semantic_steps)
    detail = denoiser.detail_expert(semantic)
    denoiser.train_detail(semantic, detail, flight, args.detail_steps)
    Checkpoint(tokenizer, encoder, semantic, detail, vae).write(args.output)


if __name__ == "__main__":
    main()
