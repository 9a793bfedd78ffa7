"""Writes the files beside the weights: config, processor, generation config, usage and model card."""

import shutil
from pathlib import Path
from typing import Any

import yaml

from vlm_grpo import __version__
from vlm_grpo.core.files import FORMAT_VERSION, read_text
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.tools.export.inspection import Inspection
from vlm_grpo.tools.export.stored_json import optional_object, read_object, write_object
from vlm_grpo.tools.export.usage import FORMAT_PROMPT_FILE, USAGE_FILE, Usage, format_prompt_path

_FRAMES = {
    "pixels": "pixels of the original image",
    "resized": "pixels of the image as the processor resizes it",
    "norm1000": "0 to 1000 across the image",
    "unit": "0 to 1 across the image",
}
_ORIGINS = {"vlm-grpo": "a vlm-grpo run", "easyr1": "an EasyR1 run", "deepspeed": "a DeepSpeed run"}


def write_config(folder: Path, origin: Path, config: dict[str, Any] | None, dtype: str, untied: bool) -> None:
    """Reuse the source's config.json if possible. A server's older transformers would misread a newer layout."""
    config = config or read_object(origin / "config.json")
    levels: list[Any] = [config, *(value for key, value in config.items() if key.endswith("_config"))]
    for level in levels:
        if isinstance(level, dict):
            for key in ("_name_or_path", "_attn_implementation_autoset"):
                level.pop(key, None)
            level.update({key: dtype for key in ("dtype", "torch_dtype") if key in level or level is config})
            if "use_cache" in level:
                level["use_cache"] = True  # gradient checkpointing turns the cache off
    for level in filter(None, [config, config.get("text_config")]) if untied else ():
        level["tie_word_embeddings"] = False
    if config.get("architectures"):  # FSDP2 renames the class that it wraps
        config["architectures"] = [name.removeprefix("FSDP") for name in config["architectures"]]
    write_object(folder / "config.json", config)
    for code in origin.glob("*.py") if config.get("auto_map") else ():
        shutil.copyfile(code, folder / code.name)


def write_processor(folder: Path, encoder: Encoder) -> None:
    encoder.processor.save_pretrained(folder)
    # transformers 5 nests these in processor_config.json, where older versions and xllm do not look.
    for part in ("image_processor", "video_processor"):
        if processor := getattr(encoder.processor, part, None):
            processor.save_pretrained(folder)


def write_generation_config(folder: Path, origins: list[Path], encoder: Encoder) -> None:
    """Write the model's own generation config, plus every token that ends a reply in training."""
    stored = next(filter(None, (optional_object(origin / "generation_config.json") for origin in origins)), {})
    declared = stored.get("eos_token_id")
    own = [declared] if isinstance(declared, int) else declared or []
    stored["eos_token_id"] = list(dict.fromkeys([*own, *encoder.end_ids]))
    for key in ("_from_model_config", "use_cache"):
        stored.pop(key, None)
    write_object(folder / "generation_config.json", stored)


def write_usage(folder: Path, usage: Usage) -> None:
    stored = {"format_version": FORMAT_VERSION, **usage.model_dump()}
    if usage.format_prompt:
        text = read_text(format_prompt_path(usage.format_prompt), "format_prompt file")
        (folder / FORMAT_PROMPT_FILE).write_text(text, encoding="utf-8")
        stored["format_prompt"] = FORMAT_PROMPT_FILE
    write_object(folder / USAGE_FILE, stored)


def write_card(folder: Path, found: Inspection, base: str | None, usage: Usage, encoder: Encoder) -> None:
    """The model card contains no local paths, because it may be uploaded."""
    is_adapter, takes_images = (folder / "adapter_config.json").exists(), bool(encoder.family.media_kinds)
    on_hub = bool(base) and len(Path(str(base)).parts) == 2 and not Path(str(base)).expanduser().exists()
    on_hub = on_hub and not str(base).startswith((".", "/", "~"))
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "image-text-to-text" if takes_images else "text-generation",
        **({"base_model": base} if on_hub else {}),
        "tags": ["vlm-grpo"],
    }
    facts = {
        "Base model": base if on_hub else base and Path(base).name,
        "Family": encoder.family.config.model_type,
        "Exported from": _ORIGINS.get(found.kind),
        "Step": found.step,
        "Smallest image area, in pixels": usage.min_pixels,
        "Largest image area, in pixels": usage.max_pixels,
        "Coordinates of its boxes": _FRAMES[usage.reply_box_frame]
        if takes_images and usage.reply_box_frame
        else None,
        "Question template": f"`{FORMAT_PROMPT_FILE}`" if usage.format_prompt else None,
    }
    lines = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n",
        f"# {'LoRA adapter' if is_adapter else 'Model'} exported by vlm-grpo {__version__}\n",
        *(f"- {name}: {value}" for name, value in facts.items() if value is not None),
    ]
    if usage.question_template:
        lines += ["\nThe model was trained on questions in this template:\n"]
        lines += [f"    {line}" for line in usage.question_template.splitlines()]
    if usage.resize_first:
        lines += ["\nThe processor cannot store the limits on image area, so resize each image to fit them."]
    lines += [
        f"\n`{USAGE_FILE}` has these settings in machine-readable form. This command applies them:\n",
        f'    vlm-grpo ask --model_name_or_path FOLDER{" --image image.jpg" * takes_images} --question "..."\n',
    ]
    (folder / "README.md").write_text("\n".join(lines), encoding="utf-8")
