"""What a recurrent or convolution layer keeps in place of keys and values.

A convolution keeps the last inputs of each channel, one fewer than its kernel is long. Its parts
(such as q, k and v) are tensors of their own, because tensor parallelism splits each by itself.
"""

from collections.abc import Callable

from pdxfer.cache.layout.pretrained.config import Config
from pdxfer.cache.layout.spec import TensorSpec

TABLE = "state"

_Tensors = tuple[TensorSpec, ...]


def state_tensors(config: Config, kind: str, dtype: str) -> _Tensors:
    if (reader := _READERS.get(config.family.name)) is None:
        raise config.refusal(f"{kind} layers of a design that pdxfer does not know")
    return reader(config, dtype)


def _conv(name: str, kernel: int, dtype: str, *, channels: int, groups: int | None) -> TensorSpec:
    rows = max(kernel - 1, 1)
    return TensorSpec(name, None, dtype, channels, table=TABLE, rows=rows, groups=groups)


def _recurrent(*, heads: int, rows: int, width: int, dtype: str = "float32") -> TensorSpec:
    return TensorSpec("recurrent", width, dtype, heads, table=TABLE, rows=rows)


def _delta_rule(
    kernel: int, dtype: str, *, key_heads: int, key_dim: int, value_heads: int, value_dim: int
) -> _Tensors:
    return (
        _conv("conv_q", kernel, dtype, channels=key_heads * key_dim, groups=key_heads),
        _conv("conv_k", kernel, dtype, channels=key_heads * key_dim, groups=key_heads),
        _conv("conv_v", kernel, dtype, channels=value_heads * value_dim, groups=value_heads),
        _recurrent(heads=value_heads, rows=key_dim, width=value_dim),
    )


def _gated_delta_net(config: Config, dtype: str) -> _Tensors:
    return _delta_rule(
        config.need("linear_conv_kernel_dim"),
        dtype,
        key_heads=config.need("linear_num_key_heads"),
        key_dim=config.need("linear_key_head_dim"),
        value_heads=config.need("linear_num_value_heads"),
        value_dim=config.need("linear_value_head_dim"),
    )


def _kimi_delta_attention(config: Config, dtype: str) -> _Tensors:
    heads, dim = config.need("linear_num_heads"), config.need("linear_head_dim")
    kernel = config.need("linear_conv_kernel_dim")
    return _delta_rule(
        kernel, dtype, key_heads=heads, key_dim=dim, value_heads=heads, value_dim=dim
    )


def _mamba1(config: Config, dtype: str) -> _Tensors:
    channels = _either(config, "mamba_expand", "expand") * config.need("hidden_size")
    kernel = _either(config, "mamba_d_conv", "conv_kernel")
    return (
        _conv("conv", kernel, dtype, channels=channels, groups=None),
        _recurrent(heads=channels, rows=1, width=_either(config, "mamba_d_state", "state_size")),
    )


def _mamba2(config: Config, dtype: str) -> _Tensors:
    heads = _either(config, "mamba_num_heads", "mamba_n_heads", "n_mamba_heads", "num_heads")
    groups = _either(config, "n_groups", "mamba_n_groups", "mamba_ngroups")
    size = _either(config, "ssm_state_size", "mamba_d_state", "state_size")
    kernel = _either(config, "conv_kernel", "mamba_d_conv")
    if config.family.name == "nemotron_h":
        channels = heads * config.need("mamba_head_dim")
    elif not (channels := config.number("mamba_d_ssm") or 0):
        channels = _either(config, "mamba_expand", "expand") * config.need("hidden_size")
    return (
        _conv("conv_x", kernel, dtype, channels=channels, groups=heads),
        _conv("conv_b", kernel, dtype, channels=groups * size, groups=groups),
        _conv("conv_c", kernel, dtype, channels=groups * size, groups=groups),
        _recurrent(heads=heads, rows=channels // heads, width=size),
    )


def _short_convolution(config: Config, dtype: str) -> _Tensors:
    channels = config.need("hidden_size")
    return (_conv("conv", config.need("conv_L_cache"), dtype, channels=channels, groups=None),)


def _lightning_attention(config: Config, dtype: str) -> _Tensors:
    heads = config.need("num_attention_heads")
    dim = config.number("head_dim") or config.need("hidden_size") // heads
    return (_recurrent(heads=heads, rows=dim, width=dim, dtype=dtype),)


def _either(config: Config, *spellings: str) -> int:
    """The number under whichever of the names the family uses."""
    own = (field for field in spellings if config.saved_name(field) in config.family.defaults)
    return config.need(next(own, spellings[0]))


_FAMILIES_BY_READER: list[tuple[Callable[[Config, str], _Tensors], str]] = [
    (_gated_delta_net, "lara_mini olmo_hybrid qwen3_5_moe_text qwen3_5_text qwen3_next"),
    (_gated_delta_net, "qwen4_exp_text qwen4_moe_text qwen4_text"),
    (_kimi_delta_attention, "bailing_hybrid glm5_next_text kimi_linear"),
    (_mamba1, "falcon_mamba jamba mamba"),
    (_mamba2, "bamba falcon_h1 granitemoehybrid mamba2 nemotron_h zamba2"),
    (_short_convolution, "lfm2 lfm2_moe lfm3"),
    (_lightning_attention, "minimax"),
]
_READERS = {name: reader for reader, names in _FAMILIES_BY_READER for name in names.split()}
