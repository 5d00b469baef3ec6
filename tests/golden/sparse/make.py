"""Writes this folder's `expected.safetensors`: FastWan's three steps in PyTorch, on the model of `README.md`.

Needs torch and diffusers.
"""

import json
import math
from itertools import product
from pathlib import Path
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from diffusers.models.transformers import transformer_wan
from safetensors.torch import load_file, save_file
from torch import Tensor

HERE = Path(__file__).parent
SMALL = HERE.parent / "small"
CASE = json.loads((HERE / "case.json").read_text())
GRID = ((CASE["frames"] + 3) // 4, CASE["height"] // 16, CASE["width"] // 16)
HEADS, BLOCKS = 2, 2
DENSE = transformer_wan.dispatch_attention_fn


def denoiser() -> WanTransformer3DModel:
    folder = SMALL / "DCM_WAN/transformer"
    weights = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    sizes = {"num_layers": BLOCKS, "num_attention_heads": HEADS, "attention_head_dim": 128 // HEADS}
    model = WanTransformer3DModel.from_config(WanTransformer3DModel.load_config(folder) | sizes)
    plain = {name.replace(".base_layer", ""): tensor for name, tensor in weights.items()}
    model.load_state_dict({name: plain[name.replace("attn1.to_k", "attn1.to_q")] for name in model.state_dict()})
    return model.eval()


def cubes() -> list[Tensor]:
    """The tokens of each. They stay in Wan's own order."""
    tokens = torch.arange(math.prod(GRID)).view(GRID)
    corners = product(*(range(0, side, 4) for side in GRID))
    return [tokens[t : t + 4, y : y + 4, x : x + 4].flatten() for t, y, x in corners]


def sparse_head(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, sparsity: float) -> Tensor:
    """Each is [tokens, channels]."""
    members, scale, result = cubes(), q.shape[1] ** -0.5, torch.empty_like(q)
    mean_k, mean_v = (torch.stack([rows[cube].mean(0) for cube in members]) for rows in (k, v))
    for cube in members:
        scores = mean_k @ q[cube].mean(0) * scale
        best = scores.argsort(descending=True)[: math.ceil((1 - sparsity) * len(members))]
        seen = torch.cat([members[index] for index in best])
        result[cube] = (q[cube] @ k[seen].T * scale).softmax(1) @ v[seen] + gate[cube] * (scores.softmax(0) @ mean_v)
    return result


@torch.no_grad()
def final_latent(prompt: Tensor, sparsity: float, is_gated: bool) -> Tensor:
    model, gates = denoiser(), []
    for block in model.blocks:
        block.attn1.register_forward_pre_hook(lambda _, inputs, b=block: gates.append(b.attn2.to_q(inputs[0])))

    def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Only self-attention has a gate waiting."""
        gate = gates.pop().view_as(q) * is_gated if gates else None
        if gate is None or sparsity == 0:
            return DENSE(q, k, v, **options)
        heads = [sparse_head(*(rows[0, :, head] for rows in (q, k, v, gate)), sparsity) for head in range(HEADS)]
        return torch.stack(heads, 1)[None]

    transformer_wan.dispatch_attention_fn = attend
    torch.manual_seed(CASE["seed"])
    clean = torch.zeros(1, 16, GRID[0], 2 * GRID[1], 2 * GRID[2])
    for sigma in (1, 0.757, 0.522):
        noisy = clean.lerp(torch.randn_like(clean), sigma)
        clean = noisy - sigma * model(noisy, torch.tensor([1000.0 * sigma]), prompt).sample
    return clean


def main() -> None:
    rows = load_file(SMALL / "expected.safetensors")["prompt_embeds"]
    prompt = torch.zeros(1, 512, rows.shape[-1])
    prompt[:, : rows.shape[-2]] = rows
    cases = {"latent": (0.8, True), "latent_dense": (0, False), "latent_ungated": (0.5, False)}
    save_file({name: final_latent(prompt, *case) for name, case in cases.items()}, HERE / "expected.safetensors")


if __name__ == "__main__":
    main()
