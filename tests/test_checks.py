from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch

import pdxfer
from pdxfer import checks
from pdxfer.checks import dtype_name, parse_size


@pytest.mark.parametrize(
    ("dtype", "spellings"),
    [
        (torch.bfloat16, ["bf16", "BF16", "BFloat16", " bfloat16 ", "torch.bfloat16"]),
        (torch.float16, ["fp16", "half", "Float16", torch.half, np.float16]),
        (torch.float32, ["fp32", "float", "torch.float", np.dtype("float32")]),
        (torch.float8_e4m3fn, ["fp8", "fp8_e4m3", "FP8-E4M3", "FLOAT8_E4M3FN"]),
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


@pytest.mark.parametrize("dtype", ["auto", "", "int4", "bf 16", None, 16, torch.complex64])
def test_an_unknown_dtype_is_named_beside_the_known_ones(dtype):
    with pytest.raises(pdxfer.InvalidArgument, match="bfloat16, float16") as caught:
        dtype_name(dtype)
    assert repr(dtype) in str(caught.value)


@pytest.mark.parametrize(
    ("size", "spellings"),
    [
        (8 << 30, ["8GiB", "8 gib", "8Gi", "8g", " 8G\n", "8192MiB", "8589934592", 8 << 30]),
        (8 * 10**9, ["8 GB", "8gb", "8000 MB", np.int64(8 * 10**9)]),
        (8 * 10**6, [8e6, "8e6", "8E+6 B", "8_000_000", np.float32(8e6), torch.tensor(8e6)]),
        (6871947673, [0.8 * (8 << 30), "6.4GiB"]),
        (1536, ["1.5k", "1.5 KiB", "1536 B", "1536 bytes"]),
        (1 << 39, [".5t", "0.5TiB"]),
        (0, ["0", 0]),
    ],
)
def test_sizes(size, spellings):
    assert [parse_size(spelling) for spelling in spellings] == [size] * len(spellings)


@pytest.mark.parametrize(
    "size",
    ["", "GiB", "-1g", "1,5 GB", "8 gigs", "8g 1m", "1e999999999", -1, 1.5, "0.8", True, None],
)
def test_a_bad_size_is_named_with_its_argument(size):
    with pytest.raises(pdxfer.InvalidArgument) as caught:
        parse_size(size, "host_bytes")
    assert f"host_bytes is {size!r}" in str(caught.value)


NOT_NUMBERS = [None, True, np.True_, torch.tensor(True), "", "three", "1,000", b"3", [3], 3j]
NOT_NUMBERS += [float("nan"), float("inf"), "nan", "inf", np.arange(2), torch.arange(2)]


@pytest.mark.parametrize(
    "value",
    [
        *(3000, 3e3, "3000", " 3000\n", "+3_000", "3e3", "3000.0"),
        *(np.int16(3000), np.float32(3000), np.array(3000), np.str_("3000")),
        *(torch.tensor(3000), torch.tensor(3000.0), torch.tensor([3000])),
    ],
    ids=repr,
)
def test_a_number_becomes_a_plain_one(value):
    read = [checks.whole_number("n", value, 0), checks.seconds("n", value)]
    read += [checks.positive_number("n", value)]
    assert [(type(number), number) for number in read] == [(int, 3000)] + 2 * [(float, 3000)]


@pytest.mark.parametrize("value", [*NOT_NUMBERS, -1, "-1"], ids=repr)
@pytest.mark.parametrize(
    "read", [lambda *given: checks.whole_number(*given, 0), checks.seconds, checks.positive_number]
)
def test_what_is_no_number_is_named_with_its_argument(read, value):
    with pytest.raises(pdxfer.InvalidArgument) as caught:
        read("limit", value)
    assert f"limit is {value!r}" in str(caught.value)


@pytest.mark.parametrize("value", [2.5, "2.5", torch.tensor(2.5), "1e-1", "8k", 11, 1e300])
def test_a_whole_number_is_never_rounded_or_clipped(value):
    with pytest.raises(pdxfer.InvalidArgument, match="whole number, from 0 to 10"):
        checks.whole_number("n", value, 0, 10)


def test_a_large_number_in_text_keeps_every_digit():
    assert checks.whole_number("n", str(2**62 + 1), 0) == 2**62 + 1


@pytest.mark.parametrize(
    "value", ["90", "90s", "90 S", "90000ms", "1.5 min", timedelta(minutes=1.5)]
)
def test_durations(value):
    assert checks.seconds("timeout", value) == 90


def test_flags_in_text_are_read_for_what_they_say():
    for value in (True, 1, np.True_, torch.tensor(True), "true", "True", " YES ", "on", "1"):
        assert checks.flag("pin", value) is True
    for value in (False, 0, None, np.False_, torch.tensor(0), "false", "FALSE", "no", "0", ""):
        assert checks.flag("pin", value) is False
    for value in ("ture", [], 0.5):
        with pytest.raises(pdxfer.InvalidArgument, match=r"pin is .*, and must be true or false"):
            checks.flag("pin", value)


def test_a_choice_comes_back_in_its_own_spelling():
    choices = ("page_first", "tp4-to-1", "HND")
    chosen = [checks.choice("x", value, choices) for value in ("Page-First", "TP4_to_1", " hnd")]
    assert tuple(chosen) == choices


def test_lists_of_text():
    for value in ("a:1,b:2", " a:1, b:2,", "a:1 b:2", ["a:1", " b:2"], np.array(["a:1", "b:2"])):
        assert checks.text_list("devices", value) == ["a:1", "b:2"]
    for value in (3, ["a", 3], b"a"):
        with pytest.raises(pdxfer.InvalidArgument, match="devices is"):
            checks.text_list("devices", value)


def test_devices():
    for value in ("cuda:1", " CUDA:1", 1, "1", np.int64(1), torch.device("cuda", 1)):
        assert checks.torch_device(value) == torch.device("cuda:1")
    for value in ("gpu0", "", -1, None, 1e30):
        with pytest.raises(pdxfer.InvalidArgument, match="must be cpu, cuda or cuda:N"):
            checks.torch_device(value)


def test_paths(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert checks.user_path("f", "~/a") == checks.user_path("f", Path("~/a")) == Path("/home/me/a")
    for value in (3, None, "a\0b"):
        with pytest.raises(pdxfer.InvalidArgument, match="must be a path"):
            checks.user_path("f", value)
