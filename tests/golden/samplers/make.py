"""Writes this folder: the final latent that diffusers' own schedulers give for each case of `cases.json`.

The model is the golden set `small` without its detail expert. Needs torch, diffusers and transformers.
"""

import json
from pathlib import Path
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler, WanTransformer3DModel
from safetensors.torch import load_file, save_file
from torch import Tensor

HERE = Path(__file__).parent
SMALL = HERE.parent / "small"
# Five frames of 48x32.
LATENT_SHAPE = (1, 16, 2, 4, 6)
# Both halves of its low 32 bits matter.
SEED = 0x1234_5678


def single_expert() -> WanTransformer3DModel:
    folder = SMALL / "DCM_WAN/transformer"
    weights = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    model = WanTransformer3DModel.from_config(WanTransformer3DModel.load_config(folder))
    model.load_state_dict({name.replace(".base_layer", ""): w for name, w in weights.items() if "lora" not in name})
    return model.eval()


def scheduler_for(case: dict[str, Any]) -> Any:
    if case["sampler"] == "renoise":
        scheduler = FlowMatchEulerDiscreteScheduler(shift=case.get("shift", 1), stochastic_sampling=True)
        scheduler.set_timesteps(sigmas=case.get("sigmas") or [1 - k / case["steps"] for k in range(case["steps"])])
        return scheduler
    scheduler = UniPCMultistepScheduler.from_pretrained(SMALL / "DCM_WAN/scheduler", flow_shift=case.get("shift", 3))
    scheduler.set_timesteps(case["steps"])
    return scheduler


@torch.no_grad()
def final_latent(model: WanTransformer3DModel, prompt: Tensor, case: dict[str, Any]) -> Tensor:
    """The negative prompt is all zeros."""
    scheduler = scheduler_for(case)
    torch.manual_seed(SEED)
    latent = torch.randn(LATENT_SHAPE) * (scheduler.sigmas[0] if case["sampler"] == "renoise" else 1)
    for timestep in scheduler.timesteps:
        velocity, negative = (model(latent, timestep[None], text).sample for text in (prompt, 0 * prompt))
        guided = negative + case.get("guidance", 1) * (velocity - negative)
        latent = scheduler.step(guided, timestep, latent).prev_sample
    return latent


def main() -> None:
    model, prompt = single_expert(), load_file(SMALL / "expected.safetensors")["prompt_embeds"]
    padded = torch.zeros(1, 512, prompt.shape[-1])
    padded[:, : prompt.shape[-2]] = prompt
    cases = json.loads((HERE / "cases.json").read_text())
    save_file({name: final_latent(model, padded, case) for name, case in cases.items()}, HERE / "expected.safetensors")


if __name__ == "__main__":
    main()
