"""One export, from the opened checkpoint to the verified folder."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict

from vlm_grpo.config.components import EncoderConfig, SourceConfig
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.quantization_record import read_record, write_record
from vlm_grpo.models.source import load_processor, locate_model, reading_model
from vlm_grpo.tools.export import companions
from vlm_grpo.tools.export.completion import complete_usage
from vlm_grpo.tools.export.destination import require_free, staged
from vlm_grpo.tools.export.exporter import Exported, ExportOptions
from vlm_grpo.tools.export.inspection import Inspection
from vlm_grpo.tools.export.layout import Layout
from vlm_grpo.tools.export.lora import Lora
from vlm_grpo.tools.export.shards import change_from, require_loadable, require_none, write_model, write_tensors
from vlm_grpo.tools.export.sources import Trained, find_bases, read_trained
from vlm_grpo.tools.export.stored_json import write_object
from vlm_grpo.tools.export.tensors import Weights

_NON_CONFIG_KWARGS = ("cache_dir", "subfolder", "attn_implementation", "trust_remote_code")
_MIN_KEPT_SHARE = 0.5


class ExportJob:
    def __init__(self, found: Inspection, options: ExportOptions, console: Console) -> None:
        transformers.logging.disable_progress_bar()
        self._found, self._options, self._console, self._stop = found, options, console, StopRequest()
        self._base_name = options.base_model or found.base_model
        own = found.config_folder
        merges = bool(found.adapter_config) and found.kind != "easyr1"
        needs_base = merges or not (own / "config.json").exists() or bool(options.base_model)
        self._bases = find_bases(found, self._base_name, required=needs_base)
        self._folders = [own, *(base.config_folder for base in self._bases)]
        usage = found.usage.overridden(options.usage)
        settings = self._settings(usage.settings())
        self._source = locate_model(SourceConfig.of(settings), str(self._first_with("config.json")))
        if getattr(self._source.family.config, "quantization_config", None):
            fix = "Export the unquantized model. For an adapter, name the unquantized model in --base_model."
            raise InputError("checkpoint-unsupported", "The model is quantized.", fix, self._source.weights)
        settings = settings.with_values(processor_name_or_path=str(self._processor_folder()))
        processor = load_processor(SourceConfig.of(settings), self._source)
        self._encoder = Encoder(
            EncoderConfig.of(settings), self._source.family, processor, self._source.generation_config
        )
        self._usage = complete_usage(usage, self._encoder, found.settings, console.report)
        self._layout = Layout(self._source)

    def write(self, output: Path) -> Exported:
        found, options = self._found, self._options
        require_free(output, [base.path for base in self._bases], options.overwrite)
        with self._stop.listening(), staged(output) as folder, torch.no_grad():
            trained = read_trained(found, self._bases, self._layout, in_fp32=options.dtype == "float32")
            base = trained.base
            if base is None and self._bases:
                base = read_trained(self._bases[0], self._bases[1:], self._layout).weights
            dtype = self._dtype(trained)
            # Trainers save only the weights that transformers loads, but servers may need the others too.
            unused = self._layout.unused(base) if base and self._layout.fits(base) else {}
            all_weights = unused | trained.weights
            weights = {name: weight.in_dtype(dtype) for name, weight in all_weights.items()}
            if options.keep_adapter:
                written = self._write_adapter(folder, trained.lora, dtype)
            else:
                written = self._write_model(folder, weights, unused)
            write_record(folder, trained.lora.quantized if trained.lora else read_record(found.path))
            companions.write_processor(folder, self._encoder)
            companions.write_usage(folder, self._usage)
            companions.write_card(folder, found, self._base_name, self._usage, self._encoder)
            changed = self._compare_with_base(base, weights)
            self._stop.check()
        return Exported(
            str(output),
            str(found.path),
            found.kind,
            found.step,
            _main_dtype(written),
            options.keep_adapter,
            len(written),
            sum(weight.num_bytes for weight in written.values()),
            self._base_name,
            changed,
        )

    def _settings(self, usage: dict[str, Any]) -> Settings:
        overrides = self._found.settings.get("model_init_kwargs") or {}
        return Settings(
            **usage | {"max_completion_length": 1},
            model_init_kwargs={key: value for key, value in overrides.items() if key not in _NON_CONFIG_KWARGS},
            trust_remote_code=self._options.trust_remote_code,
            model_adapter=self._options.model_adapter,
        )

    def _first_with(self, *names: str) -> Path:
        for folder in self._folders:
            if any((folder / name).exists() for name in names):
                return folder
        message = f"The checkpoint has no {names[0]}."
        fix = "Name the model that training started from in --base_model. The file is then taken from that model."
        raise InputError("base-missing", message, fix, str(self._folders[0]))

    def _processor_folder(self) -> Path:
        if not self._source.family.media_kinds or self._source.is_original_internvl:
            return self._first_with("tokenizer_config.json")
        return self._first_with("preprocessor_config.json", "processor_config.json")

    def _dtype(self, trained: Trained) -> torch.dtype | None:
        """None means that each weight keeps its dtype."""
        if self._options.dtype != "auto":
            return getattr(torch, self._options.dtype)
        if trained.lora and trained.lora.quantized:
            return trained.lora.quantized.dtype
        if not trained.lora or not self._found.settings:
            return None
        # A vlm-grpo adapter is merged in the precision of its training, whatever the dtype of the base's files.
        return torch.bfloat16 if self._found.settings.get("bf16") else torch.float32

    def _write_model(self, folder: Path, weights: Weights, unused_in_base: Weights) -> Weights:
        tied = {copy: original for copy, original in self._layout.tied.items() if copy in weights}
        untied = any(not torch.equal(weights[a].stored(), weights[b].stored()) for a, b in tied.items())
        if untied:
            message = (
                "The output head was trained separately from the embeddings, so the export does not tie them."
            )
            self._console.report(Finding("note", "head-untied", message, "None needed."))
        written = {name: weight for name, weight in weights.items() if untied or name not in tied}
        write_model(folder, written, self._layout, self._options.max_shard_bytes, self._stop, self._console)
        is_changed = self._source.is_config_repaired or self._settings({}).model_init_kwargs
        changed = self._source.family.config.to_diff_dict() if is_changed else None
        companions.write_config(folder, Path(self._source.weights), changed, _main_dtype(written), untied)
        companions.write_generation_config(folder, self._folders, self._encoder)
        # A vlm-grpo run copies unused tensors from its starting model.
        carried = unused_in_base | (self._layout.unused(weights) if self._found.kind == "vlm-grpo" else {})
        require_loadable(folder, self._source, self._found.path, {*carried, *(w.name for w in carried.values())})
        return written

    def _write_adapter(self, folder: Path, lora: Lora | None, dtype: torch.dtype | None) -> Weights:
        if lora is None:
            fix = "Remove --keep_adapter."
            raise InputError("bad-argument", "The checkpoint has no LoRA adapter.", fix, str(self._found.path))
        if self._bases and self._bases[0].adapter_config:
            message = (
                "This adapter was trained on top of another adapter, so no saved model can serve as its base."
            )
            fix = (
                "Remove --keep_adapter. Or export the earlier adapter first, and name the result in --base_model."
            )
            raise InputError("checkpoint-unsupported", message, fix, str(self._bases[0].path))
        if lora.quantized:
            message = (
                "This adapter was trained on a 4-bit base model. vlm-grpo loads it with that base, but other "
                "programs would apply it to the original weights, and get a different model."
            )
            fix = "For other programs, export without --keep_adapter."
            self._console.report(Finding("warning", "quantized-base", message, fix))
        config, weights = lora.as_adapter()
        if self._options.dtype != "auto":
            weights = {name: weight.in_dtype(dtype) for name, weight in weights.items()}
        base = Path(self._base_name or "").expanduser()
        base_name = str(base.resolve()) if self._base_name and base.is_dir() else self._base_name
        write_object(folder / "adapter_config.json", config | {"base_model_name_or_path": base_name})
        write_tensors(folder / "adapter_model.safetensors", {name: w.stored() for name, w in weights.items()})
        with reading_model(str(self._found.path)):
            reloaded = LoraConfig.from_pretrained(folder)
            reloaded.base_model_name_or_path = None  # otherwise peft warns that the base model was renamed
            wrapper = get_peft_model(Layout(self._source).model, reloaded, low_cpu_mem_usage=True)
            expected = get_peft_model_state_dict(wrapper, save_embedding_layers=False)
        require_none(
            self._found.path,
            missing=expected.keys() - weights.keys(),
            unexpected=weights.keys() - expected.keys(),
            misshapen=[name for name in weights.keys() & expected if weights[name].shape != expected[name].shape],
        )
        return weights

    def _compare_with_base(self, base: Weights | None, weights: Weights) -> int | None:
        report, change = self._console.report, None
        if base:
            if self._options.keep_adapter:  # nothing is merged, so nothing is rounded
                weights = {name: weight.in_dtype(torch.float32) for name, weight in weights.items()}
            change = change_from(base, weights, self._stop)
        if change is None:
            message = "The base model is unknown or unavailable, so the export was not compared with it."
            fix = "To check that training changed the weights, name the base model in --base_model."
            report(Finding("note", "base-unknown", message, fix))
            return None
        if not change.weights:
            message = (
                f"The export equals its base model, {self._base_name}, so it contains no changes from training."
            )
            fix = "Check the checkpoint's step, run `vlm-grpo diagnose` on the run, and try --dtype float32."
            report(Finding("warning", "export-equals-base", message, fix))
        elif change.kept < _MIN_KEPT_SHARE:
            message = (
                f"Rounding to {_main_dtype(weights)} changes the weights "
                "by more than half as much as training did."
            )
            fix = "Evaluate the export. --dtype float32 or --keep_adapter keeps small updates exactly."
            report(Finding("warning", "export-rounded", message, fix))
        return change.weights


def _main_dtype(weights: Weights) -> str:
    sizes: Counter[torch.dtype] = Counter()
    for weight in weights.values():
        sizes[weight.dtype] += weight.num_bytes
    return str(sizes.most_common(1)[0][0]).removeprefix("torch.")
