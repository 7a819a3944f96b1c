"""The settings of a loaded model: those of its configuration, and what tells its weights apart."""

import copy
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

from pdxfer.cache.layout.pretrained.config_file import parse_config
from pdxfer.cache.layout.pretrained.settings import settings_of
from pdxfer.integrations.transformers import weights


def model_settings(
    model: PreTrainedModel, *, revision: str | None, subfolder: str, renamed: bool
) -> dict[str, str]:
    """A model that is exactly what its name, revision and subfolder say gets the settings of its
    config.json, and so the spec that `KVSpec.from_pretrained` gives.

    `renamed` says that the caller has given the model a name. That is all there is to go by for
    a model that came from no checkpoint.
    """
    folder = model_folder(model, revision, subfolder)
    if not model.name_or_path:
        as_named = renamed
    elif folder is None:
        as_named = False
    elif Path(model.name_or_path).is_dir() and not weights.has_weight_files(folder):
        as_named = True  # the folder holds only a configuration, and serves as a name
    else:
        as_named = weights.matches_checkpoint(model, folder)
    more = {
        "subfolder": subfolder,
        "weights": None if as_named else weights.weights_digest(model),
        "adapter": weights.adapter_digest(model),
    }
    return config_settings(model, folder) | {name: text for name, text in more.items() if text}


def config_settings(model: PreTrainedModel, folder: Path | None) -> dict[str, str]:
    """The settings of the folder's file, if loading it gives the model's configuration.

    transformers fills in and renames fields in ways that change between its versions, and the
    file does not change. After an override, only the loaded configuration tells the truth.
    """
    loaded = settings_of(model.config.to_dict())
    if folder is None:
        return loaded
    try:
        written = parse_config(folder / "config.json")
        unchanged = settings_of(_as_loaded(written, model.config)) == loaded
    except Exception:  # a configuration class may raise anything at a file that is not its own
        return loaded
    return settings_of(written) if unchanged else loaded


def _as_loaded(written: dict[str, Any], like: PreTrainedConfig) -> dict[str, Any]:
    written = copy.deepcopy(written)
    if written["model_type"] == like.model_type or written["model_type"] not in CONFIG_MAPPING:
        config = type(like)(**written)
    else:  # AutoModelForCausalLM loads only the language model of a multimodal checkpoint
        config = CONFIG_MAPPING[written["model_type"]](**written).get_text_config(decoder=True)
    quantisation = getattr(like, "quantization_config", None)
    if quantisation is not None and not isinstance(quantisation, dict):
        config.quantization_config = type(quantisation).from_dict(written["quantization_config"])
    return config.to_dict()


def model_folder(model: PreTrainedModel, revision: str | None, subfolder: str) -> Path | None:
    """Where the named model's files are on this machine. Nothing is downloaded."""
    if not (name := model.name_or_path):
        return None
    if Path(name).is_dir():
        return Path(name, subfolder)
    try:
        file = try_to_load_from_cache(name, str(Path(subfolder, "config.json")), revision=revision)
    except ValueError:  # it is no hub name, but a folder that has gone
        return None
    return Path(file).parent if isinstance(file, str) else None
