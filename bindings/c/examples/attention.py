"""Checks both engines' attention against NumPy, through ctypes.

Usage: python3 attention.py PATH/libheterovdiff_c.so
"""

import sys
from collections.abc import Callable
from ctypes import (
    CDLL,
    Structure,
    byref,
    c_float,
    c_size_t,
    c_uint32,
    c_void_p,
    create_string_buffer,
    sizeof,
)
from typing import Any

import numpy as np
from numpy.typing import NDArray

HVD_F16 = 1
HVD_CAUSAL = 1
HVD_MESSAGE_BYTES = 256
QUERIES, KEYS, HEADS, KV_HEADS, HEAD_DIM = 70, 150, 4, 2, 64


class Buffer(Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_size_t))


class Needs(Structure):
    _fields_ = (("scratch_bytes", c_size_t), ("vtcm_bytes", c_size_t))


class Matrix(Structure):
    _fields_ = (
        ("data", c_void_p),
        *((name, c_size_t) for name in ("bytes", "rows", "columns", "stride")),
        ("element", c_uint32),
    )


class Npu(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("vtcm", Buffer),
        ("run_phase", c_void_p),
        ("pool", c_void_p),
    )


class Attention(Structure):
    _fields_ = (
        ("size", c_size_t),
        *((name, Matrix) for name in ("queries", "keys", "values", "mask", "output")),
        ("scratch", Buffer),
        *((name, c_uint32) for name in ("head_dim", "flags", "last_key_count")),
        ("scale", c_float),
    )


def matrix(array: NDArray[np.float16]) -> Matrix:
    rows, columns = array.shape
    return Matrix(array.ctypes.data, array.nbytes, rows, columns, 0, HVD_F16)


def call(function: Callable[..., int], *arguments: object) -> None:
    message = create_string_buffer(HVD_MESSAGE_BYTES)
    if function(*arguments, message) != 0:
        raise RuntimeError(message.value.decode())


def on_npu(library: CDLL, args: Attention) -> None:
    needs = Needs()
    call(library.hvd_attention_needs, byref(args), byref(needs))
    scratch = np.empty(needs.scratch_bytes, np.uint8)
    vtcm = np.empty(needs.vtcm_bytes, np.uint8)
    args.scratch = Buffer(scratch.ctypes.data, scratch.nbytes)
    npu = Npu(sizeof(Npu), Buffer(vtcm.ctypes.data, vtcm.nbytes))
    call(library.hvd_attention, byref(npu), byref(args))


def on_gpu(library: CDLL, args: Attention) -> None:
    gpu = c_void_p()
    call(library.hvd_gpu_open, None, byref(gpu))
    try:
        call(library.hvd_gpu_attention, gpu, byref(args))
    finally:
        library.hvd_gpu_close(gpu)


def expected(inputs: list[NDArray[np.float16]]) -> NDArray[Any]:
    """Causal, masked, grouped-query attention in FP64."""
    q, k, v = (
        x.astype(np.float64).reshape(len(x), -1, HEAD_DIM).swapaxes(0, 1)
        for x in inputs[:3]
    )
    k, v = (x.repeat(HEADS // KV_HEADS, axis=0) for x in (k, v))
    scores = q @ k.swapaxes(1, 2) / np.sqrt(HEAD_DIM) + inputs[3]
    scores[:, ~np.tri(QUERIES, KEYS, KEYS - QUERIES, dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    mixed: NDArray[Any] = weights @ v / weights.sum(axis=-1, keepdims=True)
    return mixed.swapaxes(0, 1).reshape(QUERIES, -1)


def main() -> None:
    library = CDLL(sys.argv[1])
    rng = np.random.default_rng(0)
    keys = (KEYS, KV_HEADS * HEAD_DIM)
    shapes = [(QUERIES, HEADS * HEAD_DIM), keys, keys, (QUERIES, KEYS)]
    inputs = [rng.standard_normal(shape).astype(np.float16) for shape in shapes]
    truth = expected(inputs)
    for name, run, bound in [("NPU model", on_npu, 0.01), ("OpenCL", on_gpu, 0.03)]:
        output = np.zeros_like(inputs[0])
        args = Attention(sizeof(Attention), *map(matrix, [*inputs, output]))
        args.head_dim, args.flags = HEAD_DIM, HVD_CAUSAL
        run(library, args)
        error = np.abs(output - truth).sum() / np.abs(truth).sum()
        print(f"{name}: relative L1 {error:.4f}")
        if not error < bound:
            sys.exit(f"that is not below {bound}")


if __name__ == "__main__":
    main()
