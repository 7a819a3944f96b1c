"""Loads the demo's model, and runs it the same way in every process."""

import string
import sys
from pathlib import Path
from typing import Any

import torch

from pdxfer.cache.pool import KVPool
from pdxfer.cli.demo.messages import Settings
from pdxfer.errors import InvalidArgument
from pdxfer.integrations.transformers import spec_of
from pdxfer.transport.options import RoleOptions

# isort: split
# After the adapter, which says how to get transformers if it is missing.
import transformers

TINY, TINY_HYBRID = "tiny", "tiny-hybrid"
_HYBRID_SIZES = {
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
# A large model on a CPU is slow, and the parent notices a child that has died.
_PATIENCE_SECONDS = 3600


def load(name: str, device: str, download: bool, cached: bool) -> tuple[Any, Any]:
    """The model and its tokenizer.

    A CPU gets float32, which is its fastest. So does a run with the cache: in 16 bits, a prompt
    that is computed in pieces can round differently enough to change a token.
    """
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    if not (download and sys.stderr.isatty()):
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    if name in (TINY, TINY_HYBRID):
        model, tokenizer = _tiny(hybrid=name == TINY_HYBRID)
        return model.to(device), tokenizer
    folder = Path(name).expanduser()
    source = str(folder) if folder.is_dir() else name
    dtype = "float32" if cached or torch.device(device).type == "cpu" else "auto"
    options = {"local_files_only": not download, "trust_remote_code": False}
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype, **options)
        return model.to(device), transformers.AutoTokenizer.from_pretrained(source, **options)
    except Exception as error:  # from the hub's client, the file formats or the model's code
        failed = "loaded" if folder.is_dir() else "downloaded and loaded"
        raise InvalidArgument(
            f"The model {name} could not be {failed}: {error}\n`--model {TINY}` needs no download."
        ) from error


def set_up(settings: Settings) -> tuple[Any, KVPool, RoleOptions]:
    """What a child needs for its role. The parent has downloaded the model."""
    model, _ = load(settings.model, settings.device, download=False, cached=bool(settings.cache))
    spec = spec_of(model)
    pool = KVPool(spec, spec.blocks_for(settings.most_tokens), device=settings.device)
    options = RoleOptions(
        transport=settings.transport,
        lane=settings.lane,
        timeout=_PATIENCE_SECONDS,
        trace=settings.trace,
    )
    return model, pool, options


def generate(model: Any, tokens: list[int], count: int, **options: Any) -> list[int]:
    """Up to `count` more tokens, greedily."""
    ids = torch.tensor([tokens], device=model.device)
    greedy = {"do_sample": False, "num_beams": 1, "cache_implementation": None}
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **greedy, **options
    )
    new: list[int] = output[0, len(tokens) :].tolist()
    return new


def ends_answer(model: Any, token: int) -> bool:
    stops = model.generation_config.eos_token_id
    return token in (stops if isinstance(stops, list) else [stops])


def _tiny(*, hybrid: bool) -> tuple[Any, Any]:
    """A seeded random model that reads bytes and writes letters.

    It is a Llama, or else a Qwen3.5, which has a recurrent state in three layers of four.
    """
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text" if hybrid else "llama",
        vocab_size=len(tokenizer),
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=8,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=1 << 16,
        # With the usual small weights it repeats one token, whatever its cache holds.
        initializer_range=0.1,
        **(_HYBRID_SIZES if hybrid else {}),
    )
    torch.manual_seed(0)
    model: Any = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    letters = tokenizer.encode(string.ascii_lowercase + " ", add_special_tokens=False)
    model.generation_config.suppress_tokens = sorted(set(range(len(tokenizer))) - set(letters))
    return model.eval(), tokenizer
