"""Writes this folder: what diffusers gives for the files and settings that users bring.

The model is the golden set `small` without its detail expert. Needs torch, diffusers, transformers, peft and ftfy.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan, FlowMatchEulerDiscreteScheduler, WanPipeline, WanTransformer3DModel
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers, convert_wan_vae_to_diffusers
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedTokenizerFast, UMT5EncoderModel

HERE = Path(__file__).parent
MODEL = HERE.parent / "small/DCM_WAN"
CASE: dict[str, Any] = {
    "prompt": "A cat walks on the beach.",
    "negative_prompt": "dark, slow motion",
    "frames": 5,
    "width": 48,
    "height": 32,
    "noise_seed": 7,
    "steps": 4,
    "shift": 5,
    "guidance": 4,
    "lora_strength": 0.75,
}
LORA_RANK = 2
LORA_ALPHA = 3.0
ATTENTION = [f"{kind}_attn.{part}" for kind in ("self", "cross") for part in "qkvo"]
ROUGH_PROMPTS = [
    "\x1b[1;31mred\x1b[0m fox\x00\x7f",
    "\x93quoted\x94 \x85 \u02bcem",
    "\uff21\uff22\uff23\u3000\uff76\uff9e \ufb03 \ufb05 \u0133 \u01c6",
    "<b>&amp;amp;amp;</b> &#x41;&#66; &eacute;",
    "&amp;amp;amp;amp; &lsquo;a&rsquo;",
    "\ufeffa\u00a0b\u2028c\u200bd",
    "\u0642\u0637\u0629 \u05d7\u05ea\u05d5\u05dc \u0915\u093c \u1112\u1161\u11ab",
]

Weights = dict[str, Tensor]


class WanEuler(FlowMatchEulerDiscreteScheduler):
    """Starts from the noise levels of Wan's own sampler, 1 - k / steps, which the base class then shifts."""

    def set_timesteps(self, num_inference_steps: int, device: torch.device) -> None:
        levels = [1 - step / num_inference_steps for step in range(num_inference_steps)]
        super().set_timesteps(sigmas=levels, device=device)


def read_weights(part: str) -> Weights:
    files = sorted((MODEL / part).glob("*.safetensors"))
    return {name: tensor.float() for file in files for name, tensor in load_file(file).items()}


def original_denoiser_names(blocks: int) -> list[str]:
    layers = ["patch_embedding", "time_projection.1", "head.head"]
    layers += [f"{kind}_embedding.{index}" for kind in ("time", "text") for index in (0, 2)]
    names = ["head.modulation"]
    for block in range(blocks):
        layers += [f"blocks.{block}.{layer}" for layer in [*ATTENTION, "norm3", "ffn.0", "ffn.2"]]
        names += [f"blocks.{block}.{kind}_attn.norm_{part}.weight" for kind in ("self", "cross") for part in "qk"]
        names.append(f"blocks.{block}.modulation")
    return names + [f"{layer}.{end}" for layer in layers for end in ("weight", "bias")]


def original_decoder_names() -> list[str]:
    upsamplers = (3, 7, 11)
    residuals = ["middle.0", "middle.2"] + [f"upsamples.{unit}" for unit in range(15) if unit not in upsamplers]
    convs = ["conv1", "head.2", "middle.1.to_qkv", "middle.1.proj", "upsamples.4.shortcut"]
    convs += [f"{unit}.residual.{index}" for unit in residuals for index in (2, 6)]
    convs += [f"upsamples.{unit}.resample.1" for unit in upsamplers]
    convs += [f"upsamples.{unit}.time_conv" for unit in upsamplers[:2]]
    norms = ["head.0", "middle.1.norm"] + [f"{unit}.residual.{index}" for unit in residuals for index in (0, 3)]
    names = [f"decoder.{conv}.{end}" for conv in convs for end in ("weight", "bias")]
    return names + [f"decoder.{norm}.gamma" for norm in norms] + ["conv2.weight", "conv2.bias"]


def layer_names(originals: list[str], convert: Callable[[Weights], Weights]) -> dict[str, str]:
    """The original name of each Diffusers layer, as diffusers' own loader pairs them."""
    converted = convert({name: torch.tensor(index) for index, name in enumerate(originals)})
    ending = re.compile(r"\.(weight|bias|gamma)$")
    return {ending.sub("", name): ending.sub("", originals[int(index)]) for name, index in sorted(converted.items())}


def make_lora(weights: Weights, names: dict[str, str]) -> Weights:
    """Under original names, with alphas, on blocks 0 and 2. Block 0 lacks one layer."""
    generator = torch.Generator().manual_seed(1)
    layers = [f"blocks.{block}.{layer}" for block in (0, 2) for layer in [*ATTENTION, "ffn.0", "ffn.2"]]
    layers.remove("blocks.0.cross_attn.k")
    shapes = {original: weights[f"{name}.weight"].shape for name, original in names.items() if original in layers}
    lora = {}
    for layer in layers:
        outputs, inputs = shapes[layer]
        for factor, shape in (("down", (LORA_RANK, inputs)), ("up", (outputs, LORA_RANK))):
            values = torch.randn(shape, generator=generator) * 0.125
            lora[f"diffusion_model.{layer}.lora_{factor}.weight"] = values.bfloat16()
        lora[f"diffusion_model.{layer}.alpha"] = torch.tensor(LORA_ALPHA)
    return lora


def final_latent(pipeline: WanPipeline, guidance: float) -> Tensor:
    latent: Tensor = pipeline(
        CASE["prompt"],
        CASE["negative_prompt"],
        height=CASE["height"],
        width=CASE["width"],
        num_frames=CASE["frames"],
        num_inference_steps=CASE["steps"],
        guidance_scale=guidance,
        generator=torch.Generator().manual_seed(CASE["noise_seed"]),
        output_type="latent",
    ).frames
    return latent


def main() -> None:
    weights = read_weights("transformer")
    weights = {name.replace(".base_layer", ""): tensor for name, tensor in weights.items() if "lora" not in name}
    transformer = WanTransformer3DModel.from_config(WanTransformer3DModel.load_config(MODEL / "transformer"))
    transformer.load_state_dict(weights)
    pipeline = WanPipeline(
        tokenizer=PreTrainedTokenizerFast(tokenizer_file=str(MODEL / "tokenizer/tokenizer.json"), pad_token="<pad>"),
        text_encoder=UMT5EncoderModel.from_pretrained(MODEL / "text_encoder", dtype=torch.float32),
        transformer=transformer.eval(),
        vae=AutoencoderKLWan.from_pretrained(MODEL / "vae", torch_dtype=torch.float32),
        scheduler=WanEuler(shift=CASE["shift"]),
    )
    names = layer_names(original_denoiser_names(len(transformer.blocks)), convert_wan_transformer_to_diffusers)
    lora = make_lora(weights, names)
    save_file(lora, HERE / "lora.safetensors")

    expected = {"guided": final_latent(pipeline, CASE["guidance"]), "unguided": final_latent(pipeline, 1)}
    pipeline.load_lora_weights({name: tensor.float() for name, tensor in lora.items()}, adapter_name="style")
    pipeline.set_adapters("style", CASE["lora_strength"])
    expected["lora"] = final_latent(pipeline, 1)
    save_file(expected, HERE / "expected.safetensors")

    case = CASE | {
        "sigmas": pipeline.scheduler.sigmas.tolist(),
        "cleaned": {prompt: prompt_clean(prompt) for prompt in ROUGH_PROMPTS},
        "original_names": names | layer_names(original_decoder_names(), convert_wan_vae_to_diffusers),
    }
    (HERE / "case.json").write_text(json.dumps(case, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
