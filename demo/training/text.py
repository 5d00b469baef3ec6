"""The tokenizer and the umT5 encoder. Its random weights already tell words apart, so it is frozen."""

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor
from transformers import UMT5Config, UMT5EncoderModel

from clips import SCENES

WIDTH = 64
PADDED_TOKENS = 512
TEMPLATES = (
    "a {} {} moving {}",
    "a {} {} moves {}.",
    "{} {} {}",
    "the {} {} is going {}.",
    "an {} {} moving to the {}",
)
PROMPTS = [template.format(*scene) for scene in SCENES for template in TEMPLATES]
CONTROLS = ["<pad>", "</s>", "<s>", "<unk>"]


def build_tokenizer() -> Tokenizer:
    words = sorted({word for prompt in PROMPTS for word in prompt.rstrip(".").split()})
    pieces = CONTROLS + ["\u2581", "."] + ["\u2581" + word for word in words]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return tokenizer


def build_encoder(tokenizer: Tokenizer) -> UMT5EncoderModel:
    config = UMT5Config(
        vocab_size=tokenizer.get_vocab_size(), d_model=WIDTH, d_kv=16, num_heads=4, d_ff=64, num_layers=2
    )
    # The checkpoint stores BF16, and the denoiser must see what those weights give.
    return UMT5EncoderModel(config).eval().bfloat16().float()


@torch.no_grad()
def embed(tokenizer: Tokenizer, encoder: UMT5EncoderModel, prompt: str, rows: int) -> Tensor:
    """The encoder's output, padded to `rows` with zeros."""
    states = encoder(input_ids=torch.tensor([tokenizer.encode(prompt).ids])).last_hidden_state[0]
    return torch.cat([states, states.new_zeros(rows - len(states), WIDTH)])
