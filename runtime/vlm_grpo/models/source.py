"""Reads everything about a model except its weights: the config, the model family and the processor."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import AutoConfig, AutoProcessor, GenerationConfig, PreTrainedConfig
from transformers.utils import GENERATION_CONFIG_NAME, cached_file, find_adapter_config_file

from vlm_grpo.config.components import SourceConfig
from vlm_grpo.core.files import read_text
from vlm_grpo.core.findings import InputError, MissingDependency, describe, did_you_mean
from vlm_grpo.models.families import original_internvl
from vlm_grpo.models.families.base import ModelFamily
from vlm_grpo.models.families.registry import family_for
from vlm_grpo.models.names import is_adapter_folder, require_model_folder

MAX_STACKED_LORAS = 8


@dataclass(frozen=True)
class ModelSource:
    weights: str  # Hub name or folder of the full weights
    loras: tuple[str, ...]  # earlier LoRA adapters to merge into them, oldest first
    hub_kwargs: dict[str, Any]
    family: ModelFamily
    generation_config: Any  # None if there is no generation_config.json
    stored_config: dict[str, Any]  # the unmodified contents of config.json
    # Whether `family.config` is a repaired version of config.json, which transformers would misread or reject.
    is_config_repaired: bool

    @property
    def is_original_internvl(self) -> bool:
        return self.stored_config.get("model_type") == original_internvl.MODEL_TYPE


@contextmanager
def reading_model(name: str) -> Iterator[None]:
    """Turn library errors about a model's files into a finding."""
    try:
        yield
    except ImportError as error:
        message = f"The model needs a package that cannot be imported ({describe(error)})"
        raise MissingDependency(
            "dependency-missing", message, "Install that package. `vlm-grpo env` checks the installation.", name
        ) from error
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        fix = "Pass a complete model folder or a Hub model that you can access, and check the *_kwargs settings."
        raise InputError("model-unreadable", f"Cannot load the model ({describe(error)})", fix, name) from error


def locate_model(config: SourceConfig, name: str) -> ModelSource:
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    hub_kwargs: dict[str, Any] = {"trust_remote_code": config.trust_remote_code}
    hub_kwargs |= {
        key: config.model_init_kwargs[key] for key in ("cache_dir", "subfolder") & config.model_init_kwargs.keys()
    }
    loras: list[str] = []
    with reading_model(name):
        require_model_folder(name)
        while not Path(name, "config.json").exists() and (found := find_adapter_config_file(name)):
            loras.insert(0, name)
            name = json.loads(Path(found).read_text(encoding="utf-8"))["base_model_name_or_path"]
            if config.base_model and not is_adapter_folder(name or ""):
                name = str(Path(config.base_model).expanduser())
            require_model_folder(
                name, f"This is the base model of the adapter {loras[0]}. Pass its location in --base_model."
            )
            if len(loras) > MAX_STACKED_LORAS:
                raise ValueError("the LoRA adapters name each other as their base")
        if config.model_revision:
            hub_kwargs["revision"] = config.model_revision
        stored, _ = PreTrainedConfig.get_config_dict(name, **hub_kwargs)
        model_config, is_repaired = _read_config(name, stored, config.model_init_kwargs, hub_kwargs)
        generation = _read_generation_config(name, hub_kwargs)
    family = family_for(model_config, config.model_adapter)
    return ModelSource(name, tuple(loras), hub_kwargs, family, generation, stored, is_repaired)


def load_processor(config: SourceConfig, source: ModelSource) -> Any:
    with_processor = [lora for lora in source.loras if Path(lora, "tokenizer_config.json").exists()]
    name = config.processor_name_or_path or [source.weights, *with_processor][-1]
    with reading_model(name):
        has_own = name != source.weights and Path(name, "processor_config.json").exists()
        if source.is_original_internvl and not has_own:
            processor = original_internvl.converted_processor(
                source.stored_config, source.family.config, name, source.hub_kwargs
            )
        else:
            processor = AutoProcessor.from_pretrained(name, **source.hub_kwargs)
        tile_limit = source.family.tile_limit
        tiles = {tile_limit: config.max_anyres_num} if tile_limit and config.max_anyres_num else {}
        if changes := config.processor_kwargs | tiles:
            _configure_images(processor, changes)
    if config.chat_template:
        processor.chat_template = read_text(Path(config.chat_template).expanduser(), "chat template")
    if not processor.chat_template:
        fix = "Use an instruction-tuned model, or pass --chat_template FILE."
        raise InputError("model-unreadable", "The model has no chat template.", fix, name)
    return processor


def _read_config(
    name: str, stored: dict[str, Any], overrides: dict[str, Any], hub_kwargs: dict[str, Any]
) -> tuple[Any, bool]:
    """The config, and whether it had to be repaired."""
    if stored.get("model_type") == original_internvl.MODEL_TYPE:
        converted = original_internvl.converted_config(stored, name, hub_kwargs)
        kind, values = type(converted), converted.to_dict()
    else:
        config = AutoConfig.from_pretrained(name, **overrides | hub_kwargs)
        if "text_config" in stored or "text_config" not in config.sub_configs or "num_hidden_layers" not in stored:
            return config, False
        if "num_hidden_layers" not in vars(config):  # the config class has already nested these settings
            return config, False
        kind, values = type(config), _nested(stored, vars(type(config)()).keys())
    return kind.from_dict(values | {"_name_or_path": name}, **overrides), True


def _nested(flat: dict[str, Any], own_keys: Collection[str]) -> dict[str, Any]:
    """GLM-4.1V's file has the language model's settings at the top level, where transformers 5 ignores them."""
    own = {key: value for key, value in flat.items() if key in own_keys or key in ("model_type", "torch_dtype")}
    return own | {"text_config": {key: value for key, value in flat.items() if key not in own}}


def _read_generation_config(name: str, hub_kwargs: dict[str, Any]) -> Any:
    options = {key: value for key, value in hub_kwargs.items() if key != "trust_remote_code"}
    if cached_file(name, GENERATION_CONFIG_NAME, _raise_exceptions_for_missing_entries=False, **options):
        return GenerationConfig.from_pretrained(name, **options)
    return None


def _configure_images(processor: Any, changes: dict[str, Any]) -> None:
    """Rebuild the image processor, so that the changes are saved with the trained model too."""
    images = getattr(processor, "image_processor", None)
    known = set(images.valid_kwargs.__annotations__) if images else set()
    for key in changes.keys() - known:
        fix = f"{did_you_mean(key, known)}Its settings are: {', '.join(sorted(known)) or 'nothing'}."
        raise InputError("setting-unknown", f"The model's image processor has no setting {key!r}.", fix)
    processor.image_processor = type(processor.image_processor).from_dict(
        processor.image_processor.to_dict() | changes
    )
    # The processor's own defaults would override those of its image processor.
    defaults = getattr(processor, "images_kwargs", {})
    if overridden := changes.keys() & defaults.keys():
        processor.images_kwargs = defaults | {key: changes[key] for key in overridden}
