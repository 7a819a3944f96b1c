"""Finds and reads a model's config.json."""

import json
import os
import re
from pathlib import Path
from typing import Any

from pdxfer.checks import user_path
from pdxfer.errors import InvalidArgument, Unsupported

_NAME = "config.json"
_LONGEST = 16 << 20
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)", re.ASCII)


def read_config(
    source: str | os.PathLike[str], revision: str | None, subfolder: str
) -> tuple[str, dict[str, Any]]:
    """The model's name and its configuration. A local model is named by its folder's full path."""
    if not isinstance(source, str | os.PathLike) or not (written := str(source).strip()):
        raise InvalidArgument(f"The model is {source!r}. Give a hub name, a folder or a {_NAME}.")
    path = user_path("The model", written)
    try:
        if path.is_dir():
            return model_name(written), parse_config(path / subfolder / _NAME)
        if path.exists() and subfolder:
            raise InvalidArgument(f"{written} is a file, and so has no subfolder {subfolder!r}.")
        if path.exists():
            return model_name(str(path.parent)), parse_config(path)
    except OSError as error:
        raise InvalidArgument(f"The configuration of {written} cannot be read: {error}") from None
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(written):
        raise InvalidArgument(f"{written} is no file or folder, and no hub name like org/name.")
    return written, parse_config(_download(written, revision, subfolder))


def model_name(source: str) -> str:
    """One name for a folder however it is spelled. A hub name stays as it is."""
    path = user_path("The model", source)
    return str(path.resolve()) if source and path.is_dir() else source


def plain_subfolder(subfolder: object) -> str:
    """One spelling of a subfolder, which is empty for the model's own folder."""
    if not isinstance(subfolder, str | os.PathLike | None):
        raise InvalidArgument(f"subfolder is {subfolder!r}, and must be a path.")
    plain = os.path.normpath(subfolder or ".")
    return "" if plain == "." else plain


def weights_dtype(name: str, subfolder: str) -> str | None:
    """The dtype of a local model's weights, which is what transformers loads it in by default."""
    files = sorted(Path(name, subfolder).glob("model*.safetensors")) if Path(name).is_dir() else []
    try:
        with files[0].open("rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _LONGEST)))
        dtypes = (_FLOATS.get(tensor.get("dtype")) for tensor in header.values())
        return next(filter(None, dtypes), None)
    except (IndexError, OSError, ValueError, AttributeError, TypeError):
        return None


def _download(name: str, revision: str | None, subfolder: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise Unsupported(
            f"{name} is no local folder, and a download needs: pip install huggingface_hub"
        ) from None
    try:
        return Path(hf_hub_download(name, _NAME, subfolder=subfolder, revision=revision))
    except Exception as error:  # its HTTP client's errors share no base with its own
        raise InvalidArgument(
            f"{name} is no local folder, and the download of its {_NAME} failed: {error}"
        ) from error


def parse_config(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        raw = file.read(_LONGEST + 1)
    if len(raw) > _LONGEST:
        raise InvalidArgument(f"{path} has over {_LONGEST:,} bytes, so it is no {_NAME}.")
    try:
        config = json.loads(raw)  # from bytes, it detects UTF-16 and skips a BOM
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise InvalidArgument(f"{path} holds a {type(config).__name__}, not a JSON object.")
    return config
