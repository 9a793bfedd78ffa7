from dataclasses import asdict
from pathlib import Path

from vlm_grpo.cli.command import Outcome, Parser
from vlm_grpo.findings import Finding, InputError, did_you_mean, raise_errors
from vlm_grpo.skill.bundle import NAME, bundle_files, overlaps_source
from vlm_grpo.skill.installing import carry_out, plan_install
from vlm_grpo.tracking.console import Console

_INSTALL = Parser(
    "skill install",
    f"Copy the skill to DIR/{NAME}, or update it there. If you changed one of its files, nothing is written. "
    "Files that you added stay.",
)
_INSTALL.add_argument("folder", metavar="DIR", help="your assistant's folder of skills, such as ~/.claude/skills")
_INSTALL.switch("manual_only", "add disable-model-invocation, so that clients which know it load it only if asked")
_INSTALL.switch("force", "replace the files that you changed")
_INSTALL.switch("dry_run", "say what would change, and change nothing")
_SMOKE = Parser(
    "skill smoke",
    "Try the Python API on the CPU, with a random model and no download. Exits with 1 if a check fails. "
    "scripts/smoke_check.sh is this command.",
)


def help_text() -> str:
    return f"{_INSTALL.format_help()}\n{_SMOKE.format_help()}"


def run(arguments: list[str], console: Console) -> Outcome:
    action, *rest = arguments or [""]
    if action not in _ACTIONS:
        fix = f"{did_you_mean(action, _ACTIONS)}See `vlm-grpo skill --help`."
        raise InputError("bad-argument", "Write `skill install DIR` or `skill smoke`.", fix)
    return _ACTIONS[action](rest, console)


def _install(arguments: list[str], console: Console) -> Outcome:
    given = _INSTALL.parse_args(arguments)
    if not given.folder:
        _INSTALL.error("DIR is empty")
    folder = Path(given.folder).expanduser().absolute() / NAME
    if overlaps_source(folder):
        message = "The skill would be copied onto, or into, its own source."
        raise InputError("skill-blocked", message, "Name another folder.", str(folder))
    files = bundle_files(given.manual_only)
    plan = plan_install(files, folder)
    if not given.force:
        fix = "Move your copy away, or add --force to replace it. Nothing was written."
        raise_errors(
            Finding("error", "skill-edited", "This file is not as it was installed.", fix, str(folder / name))
            for name in plan.edited
        )
    counts = (
        f"{len(plan.written)} file(s) written, {len(plan.removed)} removed, {len(plan.edited)} edit(s) replaced"
    )
    if not given.dry_run:
        carry_out(plan, files, folder)
    text = f"Dry run for {folder}. It would have {counts}." if given.dry_run else f"Installed {folder}: {counts}."
    return Outcome(text, {"path": str(folder), **asdict(plan)})


def _smoke(arguments: list[str], console: Console) -> Outcome:
    _SMOKE.parse_args(arguments)
    from vlm_grpo.skill.smoke import CHECKS

    checks = {name: check() for name, check in CHECKS.items()}
    for name in (name for name, holds in checks.items() if not holds):
        fix = "Run `vlm-grpo env`, and reinstall what it names."
        console.report(Finding("error", "smoke-failed", f"This does not hold: {name}.", fix))
    lines = [f"{'ok' if holds else 'FAILED':<8}{name}" for name, holds in checks.items()]
    return Outcome("\n".join(lines), {"checks": checks}, int(not all(checks.values())))


_ACTIONS = {"install": _install, "smoke": _smoke}
