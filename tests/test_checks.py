import numpy as np
import pytest
import torch

import pdxfer
from pdxfer.checks import dtype_name, parse_size


@pytest.mark.parametrize(
    ("dtype", "spellings"),
    [
        (torch.bfloat16, ["bf16", "BF16", "BFloat16", " bfloat16 ", "torch.bfloat16"]),
        (torch.float16, ["fp16", "half", "Float16", torch.half]),
        (torch.float32, ["fp32", "float", "torch.float", np.dtype("float32")]),
        (torch.float8_e4m3fn, ["fp8", "fp8_e4m3", "FLOAT8_E4M3FN"]),
        (torch.float8_e5m2, ["fp8_e5m2", "torch.float8_e5m2"]),
        (torch.uint8, ["u8", "uint8"]),
        (torch.int8, ["i8", "Int8"]),
    ],
)
def test_every_spelling_of_a_dtype_gives_the_same_spec(dtype, spellings):
    spec = pdxfer.KVSpec("m", 1, 2, 8, dtype=dtype)
    assert pdxfer.KVPool(spec, 1).layer(0)["k"].dtype == dtype
    for spelling in spellings:
        assert pdxfer.KVSpec("m", 1, 2, 8, dtype=spelling) == spec


@pytest.mark.parametrize("dtype", ["auto", "", "int4", "bf 16", None, 16, torch.float64])
def test_an_unknown_dtype_is_named_beside_the_known_ones(dtype):
    with pytest.raises(pdxfer.InvalidArgument, match="bfloat16, float16") as caught:
        dtype_name(dtype)
    assert repr(dtype) in str(caught.value)


@pytest.mark.parametrize(
    ("size", "spellings"),
    [
        (8 << 30, ["8GiB", "8 gib", "8Gi", "8g", " 8G\n", "8192MiB", "8589934592", 8 << 30]),
        (8 * 10**9, ["8 GB", "8gb", "8000 MB", np.int64(8 * 10**9)]),
        (1536, ["1.5k", "1.5 KiB", "1536 B", "1536 bytes"]),
        (1 << 39, [".5t", "0.5TiB"]),
        (0, ["0", 0]),
    ],
)
def test_sizes(size, spellings):
    assert [parse_size(spelling) for spelling in spellings] == [size] * len(spellings)


@pytest.mark.parametrize(
    "size", ["", "GiB", "-1g", "1,5 GB", "8 gigs", "8g 1m", -1, 1.5, True, None]
)
def test_a_bad_size_is_named_with_its_argument(size):
    with pytest.raises(pdxfer.InvalidArgument) as caught:
        parse_size(size, "host_bytes")
    assert f"host_bytes is {size!r}" in str(caught.value)
