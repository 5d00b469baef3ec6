"""Writes the GGUF files of `cargo xtask ggml` from SmolLM2, with no PyTorch.

    python models.py SMOLLM2_FOLDER OUTPUT_FOLDER

`smollm2-F16.gguf` is the whole model in F16. The others keep its first two layers and its commonest tokens, in
the structure of each family. They write nonsense, but their values are those of a trained model.
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  It teaches NumPy BF16.
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

Weights = dict[str, NDArray[np.float32]]

HEAD_SIZE = 64
FEW_LAYERS = 2
FEW_TOKENS = 1024


def pair_adjacent(weights: NDArray[np.float32]) -> NDArray[np.float32]:
    """Reorders a projection's outputs, since llama.cpp's Llama rotates adjacent channels."""
    halves = weights.reshape(-1, 2, HEAD_SIZE // 2, weights.shape[1])
    return halves.swapaxes(1, 2).reshape(weights.shape)


def tensors(checkpoint: Weights, family: str, layers: int) -> Weights:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    random = np.random.default_rng(0)
    found: Weights = {}
    for source, weights in sorted(checkpoint.items()):
        name = names.get_name(source, try_suffixes=[".weight"])
        if name is None:
            continue
        stem = name.removesuffix(".weight")
        is_rotated = stem.endswith(("attn_q", "attn_k"))
        found[name] = pair_adjacent(weights) if is_rotated and family == "llama" else weights
        if family == "qwen2" and (is_rotated or stem.endswith("attn_v")):
            found[f"{stem}.bias"] = random.normal(0, 0.1, len(weights)).astype(np.float32)
        if family == "qwen3" and is_rotated:
            found[f"{stem}_norm.weight"] = random.uniform(0.5, 1.5, HEAD_SIZE).astype(np.float32)
    return found


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, count: int) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    numbers: dict[str, int] = tokenizer["model"]["vocab"]
    tokens = sorted(numbers, key=numbers.__getitem__)[:count]
    merges = [merge for merge in tokenizer["model"]["merges"] if numbers[merge.replace(" ", "")] < count]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if one in special else gguf.TokenType.NORMAL for one in tokens])
    writer.add_token_merges(merges)
    gguf.SpecialVocab(folder).add_to_gguf(writer)


def save(writer: gguf.GGUFWriter, found: Weights) -> None:
    for name, weights in found.items():
        writer.add_tensor(name, weights if weights.ndim == 1 else weights.astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(path: Path, folder: Path, checkpoint: Weights, family: str, is_whole: bool) -> None:
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    layers, tokens = (config["num_hidden_layers"], config["vocab_size"]) if is_whole else (FEW_LAYERS, FEW_TOKENS)
    writer = gguf.GGUFWriter(path, family)
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_tokenizer(writer, folder, tokens)
    found = tensors(checkpoint, family, layers)
    save(writer, found | {"token_embd.weight": found["token_embd.weight"][:tokens]})


def write_lora(path: Path, checkpoint: Weights) -> None:
    """An adapter of rank 8 for the two-layer Llama."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 4.0)
    random = np.random.default_rng(1)
    found: Weights = {}
    for name, weights in tensors(checkpoint, "llama", FEW_LAYERS).items():
        if name.startswith("blk.") and weights.ndim == 2:
            outputs, inputs = weights.shape
            found[f"{name}.lora_a"] = random.normal(0, 0.2, (8, inputs)).astype(np.float32)
            found[f"{name}.lora_b"] = random.normal(0, 0.2, (outputs, 8)).astype(np.float32)
    save(writer, found)


def main() -> None:
    folder, output = map(Path, sys.argv[1:])
    checkpoint = {name: one.astype(np.float32) for name, one in load_file(folder / "model.safetensors").items()}
    write_model(output / "smollm2-F16.gguf", folder, checkpoint, "llama", is_whole=True)
    for family in ["llama", "qwen2", "qwen3"]:
        write_model(output / f"{family}.gguf", folder, checkpoint, family, is_whole=False)
    write_lora(output / "lora.gguf", checkpoint)


if __name__ == "__main__":
    main()
