"""Writes and reads the folder layout of DCM-Wan2.1, in BF16."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor
from transformers import UMT5EncoderModel

import denoiser

WEIGHTS = "diffusion_pytorch_model.safetensors"
# The detail expert's full-size parts. DCM stores them beside the semantic ones, as NAME_lora.
EXPERT_PARTS = ("condition_embedder", "proj_out")


@dataclass(frozen=True)
class Checkpoint:
    tokenizer: Tokenizer
    encoder: UMT5EncoderModel
    semantic: WanTransformer3DModel
    detail: WanTransformer3DModel
    vae: AutoencoderKLWan

    def write(self, root: Path) -> None:
        semantic = self.semantic.state_dict()
        tensors = {detail_name(name): tensor for name, tensor in self.detail.state_dict().items()}
        tensors |= {name: tensor for name, tensor in semantic.items() if name.startswith(EXPERT_PARTS)}
        write_part(root / "transformer" / WEIGHTS, json.loads(self.semantic.to_json_string()), tensors)
        write_part(root / "vae" / WEIGHTS, json.loads(self.vae.to_json_string()), self.vae.state_dict())
        tensors = {name: tensor for name, tensor in self.encoder.state_dict().items() if "embed_tokens" not in name}
        write_part(root / "text_encoder/model.safetensors", self.encoder.config.to_diff_dict(), tensors)
        (root / "tokenizer").mkdir(exist_ok=True)
        self.tokenizer.save(str(root / "tokenizer/tokenizer.json"))
        index = {
            "_class_name": "WanPipeline",
            "text_encoder": ["transformers", "UMT5EncoderModel"],
            "tokenizer": ["transformers", "T5TokenizerFast"],
            "transformer": ["diffusers", "WanTransformer3DModel"],
            "vae": ["diffusers", "AutoencoderKLWan"],
        }
        write_json(root / "model_index.json", index)

    @staticmethod
    def read(root: Path) -> "Checkpoint":
        tensors = load_file(root / "transformer" / WEIGHTS)
        semantic = WanTransformer3DModel.from_config(WanTransformer3DModel.load_config(root / "transformer"))
        detail = denoiser.detail_expert(semantic)
        base = {name.replace(".base_layer", ""): tensor for name, tensor in tensors.items() if "lora" not in name}
        semantic.load_state_dict(base)
        detail.load_state_dict({name: tensors[detail_name(name)] for name in detail.state_dict()})
        return Checkpoint(
            Tokenizer.from_file(str(root / "tokenizer/tokenizer.json")),
            UMT5EncoderModel.from_pretrained(root / "text_encoder", dtype=torch.float32),
            semantic.eval(),
            detail.eval(),
            AutoencoderKLWan.from_pretrained(root / "vae", torch_dtype=torch.float32),
        )


def detail_name(name: str) -> str:
    part, dot, rest = name.partition(".")
    return f"{part}_lora{dot}{rest}" if part in EXPERT_PARTS else name


def write_part(weights: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    weights.parent.mkdir(parents=True, exist_ok=True)
    config.pop("_name_or_path", None)
    write_json(weights.with_name("config.json"), config)
    save_file({name: tensor.to("cpu", torch.bfloat16).contiguous() for name, tensor in tensors.items()}, weights)


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
