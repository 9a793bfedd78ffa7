from dataclasses import asdict
from pathlib import Path

from vlm_grpo.cli.command import Parser
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, InputError, Outcome, did_you_mean, raise_errors
from vlm_grpo.tools.skill.bundle import NAME, bundle_files, overlaps_source
from vlm_grpo.tools.skill.installing import carry_out, plan_install

_INSTALL = Parser(
    "skill install",
    f"Copy the skill to DIR/{NAME}, or update it there. If you edited one of its files, nothing is written. "
    "Files that you added are kept.",
)
_INSTALL.add_argument("folder", metavar="DIR", help="your assistant's folder of skills, such as ~/.claude/skills")
_INSTALL.switch(
    "manual_only",
    "add disable-model-invocation to the skill, so that clients that support this key load the skill only when "
    "you ask for it",
)
_INSTALL.switch("force", "replace the files that you edited")
_INSTALL.switch("dry_run", "show what would change, without changing anything")
_SMOKE = Parser(
    "skill smoke",
    "Test the Python API on the CPU, with a random model and no download. The exit status is 1 if a check "
    "fails. scripts/smoke_check.sh is a wrapper for `vlm-grpo skill smoke`.",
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
        raise InputError("skill-blocked", message, "Choose another folder.", str(folder))
    files = bundle_files(given.manual_only)
    plan = plan_install(files, folder)
    if not given.force:
        fix = "Move your copy away, or add --force to replace it. Nothing was written."
        raise_errors(
            Finding(
                "error",
                "skill-edited",
                "This file was edited, or was not written by the installer.",
                fix,
                str(folder / name),
            )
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
    from vlm_grpo.cli.smoke_check import CHECKS

    checks = {name: check() for name, check in CHECKS.items()}
    for name in (name for name, holds in checks.items() if not holds):
        fix = "Run `vlm-grpo env`, and reinstall the packages that it reports."
        console.report(Finding("error", "smoke-failed", f"This check failed: {name}.", fix))
    lines = [f"{'ok' if holds else 'FAILED':<8}{name}" for name, holds in checks.items()]
    return Outcome("\n".join(lines), {"checks": checks}, int(not all(checks.values())))


_ACTIONS = {"install": _install, "smoke": _smoke}
