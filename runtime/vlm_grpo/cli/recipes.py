from vlm_grpo.cli.command import Parser
from vlm_grpo.config.recipes import RECIPES, description_of
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Outcome

_PARSER = Parser(
    "recipes",
    "List the recipes. `vlm-grpo config --recipe NAME` prints a recipe's settings. Flags override the values of "
    "a recipe.",
)


def help_text() -> str:
    return _PARSER.format_help()


def run(arguments: list[str], console: Console) -> Outcome:
    _PARSER.parse_args(arguments)
    recipes = {name: description_of(name) for name in RECIPES}
    return Outcome("\n".join(f"{name:<32}{text}" for name, text in recipes.items()), {"recipes": recipes})
