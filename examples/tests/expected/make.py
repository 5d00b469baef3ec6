"""Writes what transformers gives for the examples' tests, and the picture that they use.

Usage: python make.py, with torch, transformers 5 and Pillow. It downloads the three models.

`fp32` is the published model. `int8` has the weights that the examples give a device, in FP32.
Whole outputs would take over 100 MB, so samples are stored. The script prints how well they
estimate the whole measure.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor

HERE = Path(__file__).parent
LLAMA, VIT, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "facebook/dinov2-small", "google/flan-t5-small"
TEXT = (HERE / "text.txt").read_text().strip()
LOGITS_KEPT = 64
CHANNEL_STEP = 24
# Llama 3's scaling, with a context so short that it changes most frequencies.
SCALED_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 50000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}


def load(kind: Any, name: str, **changes: Any) -> Any:
    return kind.from_pretrained(name, dtype=torch.float32, **changes).eval()


def quantise(model: Any) -> Any:
    """Rounds each linear layer but the output head to INT8, with a scale for each output."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and name != "lm_head":
            scale = module.weight.abs().amax(1, keepdim=True).clamp_min(1e-30) / 127
            module.weight.copy_((module.weight / scale).round() * scale)
    return model


def llama() -> dict[str, Tensor]:
    ids = transformers.AutoTokenizer.from_pretrained(LLAMA)(TEXT, return_tensors="pt").input_ids
    assert ids.shape == (1, 256), ids.shape
    kind = transformers.AutoModelForCausalLM
    model = load(kind, LLAMA)
    fp32 = model(ids).logits[0].log_softmax(-1)
    int8 = quantise(model)(ids).logits[0]
    scaled = quantise(load(kind, LLAMA, num_hidden_layers=2, rope_parameters=SCALED_ROPE))

    # Priority sampling (Duffield, Lund and Thorup): it keeps every likely word and a random few of
    # the rest, and a sum over them with these weights estimates the whole sum without bias.
    priorities, words = (fp32.exp() / torch.rand_like(fp32)).topk(LOGITS_KEPT + 1)
    words = words[:, :-1]
    weights = fp32.gather(1, words).exp().maximum(priorities[:, -1:])

    log_ratio = int8.log_softmax(-1) - fp32
    terms = log_ratio.expm1() - log_ratio
    whole, sampled = (fp32.exp() * terms).sum(1).mean(), (weights * terms.gather(1, words)).sum(1).mean()
    print(f"KL divergence of INT8 weights alone: {whole:.6f}; from the sample, {sampled:.6f}")
    return {
        "llama.words": words.float(),
        "llama.weights": weights,
        "llama.fp32_log_probabilities": fp32.gather(1, words),
        "llama.int8_logits": int8.gather(1, words),
        "llama.scaled_rope_logits": scaled(ids).logits[0].gather(1, words)[-16:],
    }


def noise(height: int, width: int, roughness: float) -> Tensor:
    """Detail at every scale, as clouds and rock have."""
    total = torch.zeros(height, width)
    for octave in range(7):
        grid = torch.randn(1, 1, 3 << octave, 3 << octave)
        total += roughness**octave * F.interpolate(grid, (height, width), mode="bicubic")[0, 0]
    return total / total.std()


def paint(height: int = 518, width: int = 600) -> Any:
    """Mountains under clouds, their image in a lake, and a striped balloon."""

    def blend(under: Tensor, over: Tensor, share: Tensor) -> Tensor:
        return under + (over - under) * share.clamp(0, 1)[..., None]

    y, x = torch.meshgrid(torch.arange(height) / height, torch.arange(width) / height, indexing="ij")
    white, haze = torch.ones(3), torch.tensor([0.75, 0.82, 0.9])
    picture = blend(torch.tensor([0.2, 0.42, 0.8]), haze, 2 * y)
    picture = blend(picture, white, 0.6 * noise(height, width, 0.55))
    for top, colour in (0.36, [0.5, 0.53, 0.62]), (0.48, [0.38, 0.36, 0.3]), (0.6, [0.16, 0.3, 0.12]):
        ridge = top + 0.05 * noise(height, width, 0.55)[0]
        light = 1 + 0.8 * noise(height, width + 1, 0.7).diff()
        picture = blend(picture, torch.tensor(colour) * light[..., None], (y - ridge) * height)

    across, down = (x - 0.8) / 0.09, (y - 0.25) / 0.105
    depth = (1 - across**2 - down**2).clamp_min(0).sqrt()
    stripes = blend(torch.tensor([0.85, 0.12, 0.1]), torch.tensor([1, 0.8, 0.2]), 9 * (8 * across.atan2(depth)).sin())
    picture = blend(picture, stripes * (0.55 + 0.4 * depth - 0.2 * across)[..., None], 6 * depth)
    basket = (across.abs() < 0.15) & ((down - 1.2).abs() < 0.12)
    picture = blend(picture, torch.tensor([0.3, 0.2, 0.1]), basket.float())

    shore = int(0.7 * height)
    ripples = 4 * noise(height, width // 16, 0.95).repeat_interleave(17, 1)[:, :width]
    mirrored = picture.gather(0, (2 * shore - y * height + ripples).long().clamp(0, shore)[..., None].expand(-1, -1, 3))
    picture = blend(picture, mirrored * torch.tensor([0.65, 0.75, 0.85]), y * height - shore)
    return Image.fromarray((picture.clamp(0, 1) * 255).round().byte().numpy())


def sample(tokens: Tensor) -> Tensor:
    """Every 24th channel of each token, from a channel that moves on with the token."""
    return torch.stack([token[number % CHANNEL_STEP :: CHANNEL_STEP] for number, token in enumerate(tokens)])


def vit() -> dict[str, Tensor]:
    picture = Image.open(HERE / "picture.png")
    processor = transformers.BitImageProcessorPil.from_pretrained(VIT)

    def tokens(model: Any, **changes: Any) -> Tensor:
        return model(**processor(picture, return_tensors="pt", **changes)).last_hidden_state[0]

    large = {"size": {"shortest_edge": 518}, "crop_size": {"height": 518, "width": 518}}
    model = load(transformers.AutoModel, VIT)
    fp32 = F.normalize(tokens(model, **large))
    int8 = tokens(quantise(model), **large)

    # For unit vectors, one minus the cosine is half the squared distance.
    halves = (F.normalize(int8) - fp32) ** 2 / 2
    whole, sampled = 1 - halves.sum(1).mean(), 1 - CHANNEL_STEP * sample(halves).sum(1).mean()
    print(f"Mean token cosine of INT8 weights alone: {whole:.6f}; from the sample, {sampled:.6f}")
    return {
        "vit.fp32_directions": sample(fp32),
        "vit.int8_tokens": sample(int8),
        "vit.int8_directions": sample(F.normalize(int8)),
        "vit.int8_cosine_loss": (1 - sampled).reshape(1, 1),
        "vit.int8_default_directions": sample(F.normalize(tokens(model))),
        "vit.int8_cropped_tokens": sample(tokens(model, do_resize=False, crop_size={"height": 98, "width": 154})),
    }


def t5() -> dict[str, Tensor]:
    """The last feed-forward layer of the encoder, on seven tokens and the one that peaks."""
    ids = transformers.AutoTokenizer.from_pretrained(T5)(TEXT, return_tensors="pt").input_ids
    encoder = load(transformers.AutoModelForSeq2SeqLM, T5).encoder
    layer, seen = encoder.block[7].layer[1], []
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    encoder(ids)
    update = quantise(layer).DenseReluDense(layer.layer_norm(seen[0]))
    rows = [*range(7), int(update.abs().amax(1).argmax())]
    print(f"T5's feed-forward output reaches {update.abs().max():.0f}")
    return {"t5.input": seen[0][rows], "t5.int8_output": update[rows]}


def main() -> None:
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    paint().save(HERE / "picture.png", optimize=True)
    tensors = llama() | vit() | t5()
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, HERE / "expected.safetensors")


if __name__ == "__main__":
    main()
