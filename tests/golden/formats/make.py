"""Writes this folder. Needs torch, safetensors, gguf, sentencepiece and protobuf."""

import io
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import sentencepiece
import torch
from safetensors.torch import save_file
from sentencepiece import sentencepiece_model_pb2

HERE = Path(__file__).parent
BLOCK_TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
SENTENCES = ["a red fox runs through the snow", "a cat walks on the beach", "2 cats and a fox... in the sun"]
# Each line maps code points to others: to a digit, to three dots, to a space and to nothing.
CHARACTER_MAP = "B2\t32\n2026\t2E 2E 2E\n5F\t20\nAD\t\n"
PROMPTS = ["a red fox", "² cats…", "_a _ cat_", "\xada be\xadach", "\xad"]


def flattened(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value.detach().float().contiguous().clone()
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flattened(item, f"{name}.{key}")


def pytorch() -> dict[str, torch.Tensor]:
    shared = torch.randn(4, 5, 6)
    long = torch.randn(3, 700).half()
    marked = torch.randn(2)
    marked.note = "an attribute"
    types = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
    state = {
        "types": {str(dtype).removeprefix("torch."): torch.randn(2, 3).to(dtype) for dtype in types},
        "views": {
            "whole": shared,
            "offset": shared[2:],
            "permuted": shared.permute(2, 0, 1),
            "stepped": shared[1:, ::2, 1::3],
            "expanded": shared[0, :1].expand(3, 6),
            "one_row": shared[1:2].transpose(1, 2),
            "scalar": shared[1, 2, 3],
            "empty": shared[:0],
            "transposed": long.t(),
            "thin": long[:, ::100],
            "fp8": shared.to(torch.float8_e4m3fn)[1].t(),
        },
        "module": torch.nn.Sequential(torch.nn.Linear(3, 2)).state_dict(),
        "list": [torch.nn.Parameter(torch.randn(2, 2)), (marked, {7: torch.randn(1)})],
        "plain": [None, True, -3, 1 << 40, 1 << 70, 0.5, "text", b"bytes", b"", {1}, shared.shape, torch.float16],
    }
    torch.save(state, HERE / "views.pt")
    torch.save(state, HERE / "views-protocol-4.pt", pickle_protocol=4)
    return dict(flattened(torch.load(HERE / "views.pt", weights_only=False), "views"))


def scaled() -> dict[str, torch.Tensor]:
    stored = {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)}
    expected = {}
    for name, dtype in [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)]:
        codes = torch.arange(256, dtype=torch.uint8)
        stored[name] = codes[codes.view(dtype).float().isfinite()].view(dtype)
        expected[f"scaled.{name}"] = stored[name].float()
    forms = [
        ("comfy_old", torch.float8_e4m3fn, "scale_weight", torch.rand(())),
        ("comfy_new", torch.float8_e4m3fn, "weight_scale", torch.rand(())),
        ("one_element", torch.float8_e5m2, "scale_weight", torch.rand(1).bfloat16()),
        ("wide", torch.bfloat16, "scale_weight", torch.rand(1)),
        ("rows", torch.float8_e4m3fn, "weight_scale", torch.rand(4, 1)),
        ("int8", torch.int8, "weight_scale", torch.rand(4).half()),
    ]
    for layer, dtype, key, scale in forms:
        weight = (30 * torch.randn(4, 4)).to(dtype)
        stored |= {f"{layer}.weight": weight, f"{layer}.{key}": scale}
        expected[f"scaled.{layer}.weight"] = weight.float() * scale.float().reshape(-1, 1)
    settings = {"format": "float8_e4m3fn", "full_precision_matrix_mult": True}
    stored["comfy_new.comfy_quant"] = torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)
    stored |= {"comfy_old.scale_input": torch.rand(()), "comfy_new.input_scale": torch.rand(())}
    metadata = {"_quantization_metadata": json.dumps({"layers": {"comfy_new": settings}})}
    save_file(stored, HERE / "scaled.safetensors", metadata)
    return expected


def finish(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def blocks() -> dict[str, torch.Tensor]:
    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(HERE / "blocks.gguf", "wan")
    for name in BLOCK_TYPES:
        kind = gguf.GGMLQuantizationType[name]
        values, size = gguf.GGML_QUANT_SIZES[kind]
        # Any bytes are valid blocks, unless a scale among them is not finite.
        while True:
            data = random.integers(256, size=(3, size * max(1, 64 // values)), dtype=np.uint8)
            if np.isfinite(gguf.dequantize(data, kind)).all():
                break
        writer.add_tensor(name, data, raw_dtype=kind)
    for name, shape, kind_name in [
        ("five_axes", (2, 3, 1, 2, 2), "F32"),
        ("F16", (2, 3), "F16"),
        ("BF16", (2, 3), "BF16"),
        ("reshaped", (2, 32), "Q8_0"),
    ]:
        kind = gguf.GGMLQuantizationType[kind_name]
        writer.add_tensor(name, gguf.quantize(random.normal(size=shape).astype(np.float32), kind), raw_dtype=kind)
    writer.add_array("comfy.gguf.orig_shape.reshaped", [4, 2, 8])
    finish(writer)
    tensors = gguf.GGUFReader(HERE / "blocks.gguf").tensors
    expected = {f"blocks.{t.name}": torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in tensors}
    return expected | {"blocks.reshaped": expected["blocks.reshaped"].reshape(4, 2, 8)}


def vocabulary() -> None:
    stored = io.BytesIO()
    with tempfile.NamedTemporaryFile("w") as rules:
        rules.write(CHARACTER_MAP)
        rules.flush()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(SENTENCES),
            model_writer=stored,
            vocab_size=32,
            hard_vocab_limit=False,
            normalization_rule_tsv=rules.name,
            minloglevel=2,
        )
    model = sentencepiece_model_pb2.ModelProto.FromString(stored.getvalue())
    writer = gguf.GGUFWriter(HERE / "vocabulary.gguf", "t5encoder")
    writer.add_tokenizer_model("t5")
    writer.add_token_list([piece.piece for piece in model.pieces] + ["[PAD]"])
    writer.add_token_scores([piece.score for piece in model.pieces] + [-10000.0])
    writer.add_token_types([piece.type for piece in model.pieces] + [int(gguf.TokenType.UNUSED)])
    writer.add_precompiled_charsmap(model.normalizer_spec.precompiled_charsmap)
    finish(writer)
    processor = sentencepiece.SentencePieceProcessor(model_proto=stored.getvalue())
    tokens = {prompt: processor.encode(prompt, add_eos=True) for prompt in PROMPTS}
    (HERE / "tokens.json").write_text(json.dumps(tokens) + "\n")


if __name__ == "__main__":
    torch.manual_seed(0)
    save_file(pytorch() | scaled() | blocks(), HERE / "expected.safetensors")
    vocabulary()
