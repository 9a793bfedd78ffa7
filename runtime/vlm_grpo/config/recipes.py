"""The recipes and templates that ship in the package. A recipe's first line describes it."""

from pathlib import Path

from vlm_grpo.config.fields import split_on_colons
from vlm_grpo.config.layers import Layers
from vlm_grpo.config.yaml_file import ConfigFile, read_config
from vlm_grpo.findings import Finding, InputError, did_you_mean, excerpt

_FOLDER = Path(__file__).parent.parent / "recipes"
RECIPES = {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"))}
TEMPLATES = {path.stem: path for path in sorted(_FOLDER.glob("templates/*.jinja"))}


def description_of(name: str) -> str:
    return RECIPES[name].read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")


def recipe_files(name: object) -> list[ConfigFile]:
    """The recipe, after those that it builds on."""
    if not isinstance(name, str) or name not in RECIPES:
        fix = f"{did_you_mean(str(name), RECIPES)}`vlm-grpo recipes` lists them."
        raise InputError("bad-value", f"There is no recipe {excerpt(name)}.", fix)
    config = read_config(RECIPES[name])
    base = config.values.pop("recipe", None)
    return [*(recipe_files(base) if base else []), config]


def drop_unrelated_held_out_rows(layers: Layers) -> None:
    """A recipe's held-out rows measure progress on its own training data, and on no other."""
    held_out, names = layers.values.get("val_file_paths"), split_on_colons(layers.values.get("data_file_paths"))
    if not (held_out and layers.place("val_file_paths").recipe and isinstance(names, list)):
        return
    if all(str(name).partition("@")[0] != held_out.partition("@")[0] for name in names):
        layers.drop("val_file_paths")
        message = f"The recipe's training data is replaced, so its held-out rows, {held_out}, are not used."
        fix = "To validate, add --val_split_ratio 0.05 or --val_file_paths."
        layers.findings.append(Finding("warning", "settings-inferred", message, fix))


def use_shipped_template(layers: Layers) -> None:
    """`math.jinja` means `math`, unless the working directory has such a file."""
    name = str(layers.values.get("format_prompt"))
    if (stem := name.removesuffix(".jinja")) != name and stem in TEMPLATES and not Path(name).exists():
        layers.values["format_prompt"] = stem
        message = f"There is no {name} in {Path.cwd()}, so the shipped template {stem} is used."
        fix = f"To use a file of your own, give its path. --format_prompt {stem} names the shipped one."
        layers.findings.append(Finding("note", "settings-inferred", message, fix))
