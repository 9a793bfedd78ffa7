"""The recipes and templates that ship in the package. A recipe's first line describes it."""

from pathlib import Path

from vlm_grpo.config.yaml_file import ConfigFile, read_config
from vlm_grpo.core.findings import InputError, did_you_mean, excerpt

_FOLDER = Path(__file__).parent.parent / "recipes"
RECIPES = {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"))}
TEMPLATES = {path.stem: path for path in sorted(_FOLDER.glob("templates/*.jinja"))}


def description_of(name: str) -> str:
    return RECIPES[name].read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")


def recipe_files(name: object) -> list[ConfigFile]:
    """The files of the recipes that this recipe builds on, followed by its own file."""
    if not isinstance(name, str) or name not in RECIPES:
        fix = f"{did_you_mean(str(name), RECIPES)}`vlm-grpo recipes` lists the recipes."
        raise InputError("bad-value", f"There is no recipe {excerpt(name)}.", fix)
    config = read_config(RECIPES[name])
    base = config.values.pop("recipe", None)
    return [*(recipe_files(base) if base else []), config]
