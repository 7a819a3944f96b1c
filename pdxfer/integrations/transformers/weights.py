"""Tells whether a loaded model still has the weights that its name stands for.

transformers keeps no record of the subfolder, revision or variant that it loaded, nor of an
adapter that was merged since. So the weights themselves are compared with the checkpoint, by a
sample of each tensor.
"""

import contextlib
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

_RUNS, _RUN_LENGTH = 4, 64
_WEIGHT_FILES = (".safetensors", ".bin", ".gguf")
_FIRST_EXPERT = re.compile(r"\bexperts\.0\.")

_Reader = Callable[[], torch.Tensor]


def has_weight_files(folder: Path) -> bool:
    return any(file.suffix in _WEIGHT_FILES for file in folder.rglob("*"))


def matches_checkpoint(model: torch.nn.Module, folder: Path) -> bool:
    """Whether the folder's checkpoint has some of the model's tensors, and none that differs."""
    try:
        with contextlib.ExitStack() as files:
            saved: dict[str, list[_Reader]] = defaultdict(list)
            for name, read in _checkpoint(folder, files):
                place = _layer_experts(name) if _FIRST_EXPERT.search(name) else _place(name)
                saved[place].append(read)
            verdicts = {_is_saved(name, weight, saved) for name, weight in _own_weights(model)}
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError):
        return False  # the checkpoint has been damaged or removed since it was loaded
    return True in verdicts and False not in verdicts


def weights_digest(model: torch.nn.Module) -> str | None:
    """None if the model has no values, as on the meta device."""
    weights = [weight for _, weight in _own_weights(model)]
    return _digest(weights, []) if weights else None


def adapter_digest(model: torch.nn.Module) -> str | None:
    """Stands for the PEFT adapters that take part in a forward pass, whatever they are called."""
    weights: list[torch.Tensor] = []
    notes: list[object] = []
    for module_name, module, holders in _adapted_modules(model):
        merged = getattr(module, "merged_adapters", [])
        active = () if module.disable_adapters else merged or module.active_adapters
        for adapter in active:  # type: ignore[union-attr]
            for holder in holders:
                if adapter in holder:
                    part = holder[adapter]
                    weights += [part] if isinstance(part, torch.Tensor) else part.parameters()
                    notes.append([_place(module_name), getattr(module, "scaling", {}).get(adapter)])
    weights = [weight for weight in weights if not weight.is_meta]
    return _digest(weights, notes) if weights else None


def _adapted_modules(
    model: torch.nn.Module,
) -> Iterator[tuple[str, torch.nn.Module, list[torch.nn.ModuleDict]]]:
    """Each module that PEFT has wrapped, with the dicts that hold its adapters' parts."""
    for name, module in model.named_modules():
        if holders := getattr(module, "adapter_layer_names", ()):
            yield name, module, [getattr(module, one) for one in holders if hasattr(module, one)]


def _own_weights(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters that have values and belong to no adapter, under their names without PEFT."""
    of_adapters = {
        id(weight)
        for _, _, holders in _adapted_modules(model)
        for holder in holders
        for weight in holder.parameters()
    }
    for name, weight in model.named_parameters():
        # A sharded or quantised tensor of a class of its own cannot be sliced like a plain one.
        is_plain = type(weight.data) is torch.Tensor and not weight.is_meta
        if is_plain and id(weight) not in of_adapters:
            yield name.replace(".base_layer", "").replace(".original_module", ""), weight.data


def _checkpoint(folder: Path, files: contextlib.ExitStack) -> Iterator[tuple[str, _Reader]]:
    """The tensors that transformers loads from a folder by default. The files are only mapped."""
    if paths := _shards(folder, "model.safetensors"):
        for path in paths:
            file = files.enter_context(safe_open(path, "pt"))
            names = file.keys()
            yield from ((name, partial(file.get_tensor, name)) for name in names)
        return
    for path in _shards(folder, "pytorch_model.bin"):
        tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
        yield from ((name, partial(tensors.get, name)) for name in tensors)


def _shards(folder: Path, name: str) -> list[Path]:
    if (folder / name).is_file():
        return [folder / name]
    if not (index := folder / f"{name}.index.json").is_file():
        return []
    return [folder / shard for shard in set(json.loads(index.read_bytes())["weight_map"].values())]


def _place(name: str) -> str:
    """The end of a tensor's name, from its layer's number on. Loading renames only the start."""
    parts = name.split(".")
    return ".".join(parts[next((at for at, part in enumerate(parts) if part.isdecimal()), -2) :])


def _layer_experts(name: str) -> str:
    return _place(name).partition(".")[0] + " experts"


def _is_saved(name: str, weight: torch.Tensor, saved: dict[str, list[_Reader]]) -> bool | None:
    """None where the checkpoint has nothing that can be compared."""
    if _place(name) not in saved and weight.dim() == 3 and "experts" in name:
        # Loading stacks a layer's experts, and the stack begins as the first of them does.
        weight = weight.flatten()[:_RUN_LENGTH]
        others = [read().flatten()[:_RUN_LENGTH] for read in saved.get(_layer_experts(name), ())]
    else:
        others = [read() for read in saved.get(_place(name), ())]
    others = [other for other in others if _comparable(weight, other)]
    sample = _sample(weight)
    same = (
        torch.equal(_bytes(sample), _bytes(_sample(other).to(sample.dtype))) for other in others
    )
    return any(same) if others else None


def _comparable(weight: torch.Tensor, other: torch.Tensor) -> bool:
    """Loading casts between the wider floats, and anything else is quantisation."""
    wide = all(one.is_floating_point() and one.element_size() > 1 for one in (weight, other))
    return weight.shape == other.shape and (wide or weight.dtype == other.dtype)


def _sample(weight: torch.Tensor) -> torch.Tensor:
    """A few short runs, so that a file on a slow disk is read in few places."""
    flat = weight.detach().flatten()
    starts = [len(flat) * run // _RUNS for run in range(_RUNS)]
    return torch.cat([flat[start : start + _RUN_LENGTH] for start in starts]).cpu()


def _bytes(sample: torch.Tensor) -> torch.Tensor:
    return sample.view(torch.uint8)


def _digest(weights: Iterable[torch.Tensor], notes: list[object]) -> str:
    digest = hashlib.sha256(repr(notes).encode())
    for weight in weights:
        digest.update(_bytes(_sample(weight)).numpy().tobytes())
    return digest.hexdigest()[:32]
