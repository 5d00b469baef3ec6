"""Writes this folder: a seeded LoRA of each kind, and the final latent that it gives upstream.

Run it from `tests/golden` as `python -m loras.make`. It needs what `community/make.py` needs.
"""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from community.make import CASE, MODEL, WanEuler, Weights, final_latent, read_weights
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel
from peft import LoHaConfig, LoKrConfig, LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedTokenizerFast, UMT5EncoderModel

HERE = Path(__file__).parent
STRENGTH: float = CASE["lora_strength"]
ORIGINAL: dict[str, str] = json.loads((HERE.parent / "community/case.json").read_text("utf-8"))["original_names"]
# Each projection once, so that no two blocks are alike.
LAYERS = [
    *(f"blocks.0.{layer}" for layer in ("attn1.to_q", "attn1.to_v", "attn2.to_out.0", "ffn.net.2")),
    *(f"blocks.1.{layer}" for layer in ("attn2.to_q", "attn2.to_k")),
    *(f"blocks.2.{layer}" for layer in ("attn1.to_k", "attn1.to_out.0", "attn2.to_v", "ffn.net.0.proj")),
]
TIME = "condition_embedder.time_embedder.linear_2"


def lora_config(**settings: Any) -> PeftConfig:
    return LoraConfig(**({"r": 2, "lora_alpha": 3, "target_modules": LAYERS} | settings))


# The settings, and the deviation of what is added to each trained tensor.
PEFT_KINDS: dict[str, tuple[PeftConfig, float]] = {
    "peft_patterns": (
        lora_config(
            target_modules=[*LAYERS, "patch_embedding"],
            rank_pattern={r"blocks\.[02]\.ffn\..*": 3},
            # The first two overlap, and are not in sorted order. The last matches no whole word.
            alpha_pattern={"to_(q|v)": 1, r"^blocks\.(?!1)\d\.attn.*": 2, "proj|_k": 4},
            use_rslora=True,
            fan_in_fan_out=True,
        ),
        0.08,
    ),
    "peft_saved": (lora_config(lora_bias=True, bias="all", modules_to_save=["proj_out", "norm_q"]), 0.04),
    "peft_dora": (lora_config(target_modules=[*LAYERS, TIME], use_dora=True, init_lora_weights="orthogonal"), 0.15),
    "peft_lokr": (
        LoKrConfig(r=2, alpha=3, target_modules=LAYERS, decompose_both=True, rank_pattern={"to_v": 12}),
        0.3,
    ),
    "peft_loha": (LoHaConfig(r=2, alpha=3, target_modules=LAYERS), 0.22),
}


def noise(deviation: float, *shape: int) -> Tensor:
    """Exact in BF16, as which the files are stored."""
    return (torch.randn(shape) * deviation).bfloat16().float()


def save(lora: Weights, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    save_file({key: tensor.bfloat16().contiguous() for key, tensor in lora.items()}, path)


def train_with_peft(base: WanTransformer3DModel, kind: str) -> None:
    config, deviation = PEFT_KINDS[kind]
    asked = {key: getattr(config, key, None) for key in ("fan_in_fan_out", "target_modules")}
    model = get_peft_model(copy.deepcopy(base), config, adapter_name="style")
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += noise(deviation, *parameter.shape)
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        saved = Path(scratch, "style")
        save(load_file(saved / "adapter_model.safetensors"), HERE / kind / "adapter_model.safetensors")
        settings = json.loads((saved / "adapter_config.json").read_text("utf-8"))
    # PEFT has turned the first off by now, and writes the second in no fixed order.
    settings["target_modules"] = sorted(asked["target_modules"] or [])
    if asked["fan_in_fan_out"]:
        settings["fan_in_fan_out"] = True
    (HERE / kind / "adapter_config.json").write_text(json.dumps(settings) + "\n", "utf-8")


def load_with_peft(base: WanTransformer3DModel, kinds: list[str]) -> WanTransformer3DModel:
    model = PeftModel.from_pretrained(copy.deepcopy(base), HERE / kinds[0], adapter_name=kinds[0])
    for kind in kinds[1:]:
        model.load_adapter(HERE / kind, adapter_name=kind)
    model.base_model.set_adapter(kinds)
    for module in model.modules():
        if isinstance(module, BaseTunerLayer):
            for kind in kinds:
                module.set_scale(kind, STRENGTH)
    return model.get_base_model().eval()


def differences(weights: Weights) -> Weights:
    """Changes `weights`, and returns the LoRA that does so. So does `products`."""
    lora: Weights = {}
    for name, weight in weights.items():
        layer, _, ending = name.rpartition(".")
        is_large = weight.ndim == 2 and layer != "blocks.0.ffn.net.2"
        if is_large or name.startswith(("blocks.1", "blocks.3")):
            continue
        if ending == "scale_shift_table":
            key = f"{layer}.modulation.diff" if layer == "blocks.0" else f"{layer or 'head'}.diff_m"
        else:
            key = f"{ORIGINAL[layer]}.{'diff_b' if ending == 'bias' else 'diff'}"
        lora[f"diffusion_model.{key}"] = difference = noise(0.05, *weight.shape)
        weight += STRENGTH * difference
    return lora


def product(kind: str, index: int, outputs: int, inputs: int) -> tuple[Weights, Tensor]:
    """A layer's tensors, and what they add at an alpha of 3."""
    if kind == "lycoris_loha":
        a, b, c, d = (noise(0.36, *shape) for shape in 2 * [(outputs, 2), (2, inputs)])
        return {"hada_w1_a": a, "hada_w1_b": b, "hada_w2_a": c, "hada_w2_b": d}, 1.5 * (a @ b) * (c @ d)
    if kind == "lycoris_lokr":
        # Each of the four forms in turn. Only factors take the alpha, and the second pair's rank comes first.
        tensors: Weights = {}
        matrices, scale = [], 1.0
        for side, (rows, columns), rank in ((1, (8, 4), 3), (2, (outputs // 8, inputs // 4), 2)):
            if index & side:
                up, down = noise(0.4, rows, rank), noise(0.3, rank, columns)
                tensors |= {f"lokr_w{side}_a": up, f"lokr_w{side}_b": down}
                matrices.append(up @ down)
                scale = 3 / rank
            else:
                tensors[f"lokr_w{side}"] = noise(0.25, rows, columns)
                matrices.append(tensors[f"lokr_w{side}"])
        return tensors, scale * torch.kron(*matrices)
    up, down = noise(0.15, outputs, 2), noise(0.15, 2, inputs)
    return {"lora_up.weight": up, "lora_down.weight": down}, 1.5 * up @ down


def products(weights: Weights, kind: str) -> Weights:
    """By the formulas of ComfyUI's `weight_adapter`."""
    lora: Weights = {}
    for index, layer in enumerate(LAYERS):
        weight = weights[f"{layer}.weight"]
        tensors, delta = product(kind, index, *weight.shape)
        if kind.startswith("comfy_dora"):
            norms = weight.norm(dim=1, keepdim=True) if "rows" in kind else (weight + delta).norm(dim=0, keepdim=True)
            tensors["dora_scale"] = (norms * (1 + noise(0.2, *norms.shape))).bfloat16().float()
            delta = (weight + delta) * tensors["dora_scale"] / (norms + torch.finfo(torch.float32).eps) - weight
        weight += STRENGTH * delta
        tensors["alpha"] = torch.tensor(3.0)
        lora |= {f"lora_unet_{ORIGINAL[layer].replace('.', '_')}.{key}": value for key, value in tensors.items()}
    return lora


def main() -> None:
    weights = read_weights("transformer")
    base = WanTransformer3DModel.from_config(WanTransformer3DModel.load_config(MODEL / "transformer")).eval()
    base.load_state_dict({name.replace(".base_layer", ""): it for name, it in weights.items() if "lora" not in name})
    pipeline = WanPipeline(
        tokenizer=PreTrainedTokenizerFast(tokenizer_file=str(MODEL / "tokenizer/tokenizer.json"), pad_token="<pad>"),
        text_encoder=UMT5EncoderModel.from_pretrained(MODEL / "text_encoder", dtype=torch.float32),
        transformer=base,
        vae=AutoencoderKLWan.from_pretrained(MODEL / "vae", torch_dtype=torch.float32),
        scheduler=WanEuler(shift=CASE["shift"]),
    )
    torch.manual_seed(2)
    models = {}
    for kind in PEFT_KINDS:
        train_with_peft(base, kind)
        models[kind] = load_with_peft(base, [kind])
    models["peft_patterns+peft_dora"] = load_with_peft(base, ["peft_patterns", "peft_dora"])
    for kind in ("comfy_diff", "comfy_dora_rows", "comfy_dora_columns", "lycoris_lokr", "lycoris_loha"):
        models[kind] = copy.deepcopy(base)
        own = models[kind].state_dict()
        save(differences(own) if kind == "comfy_diff" else products(own, kind), HERE / f"{kind}.safetensors")

    expected = {}
    for kind, pipeline.transformer in models.items():
        expected[kind] = final_latent(pipeline, 1)
    save_file(expected, HERE / "expected.safetensors")


if __name__ == "__main__":
    main()
