from dataclasses import asdict

from vlm_grpo.cli.command import Outcome, resolve_and_report
from vlm_grpo.findings import Finding
from vlm_grpo.tracking.console import Console


def help_text() -> str:
    return """\
usage: vlm-grpo contract --model_name_or_path MODEL [--model_adapter FILE.py] [--json] [MODEL SETTINGS]

Check a family's adapter against the model's own forward pass, in fp32, on generated pictures: alone = batched,
sampler = plain, fast = plain, the image matters, frozen stays frozen. Exits with 1 if a clause fails.
It needs about 30 bytes of memory a parameter, so use the family's smallest model or a tiny random one."""


def run(arguments: list[str], console: Console) -> Outcome:
    resolved = resolve_and_report(arguments, console)
    resolved.require("model_name_or_path")
    from vlm_grpo.preflight.contract import Clause, check_contract

    def report(clause: Clause) -> None:
        if clause.holds:
            console.say(f"{clause.name}: {clause.evidence}")
        else:
            fix = "Mend the adapter; the model-modules page says which method each clause tests."
            console.report(Finding("error", "contract-broken", f"{clause.name} fails: {clause.evidence}.", fix))

    clauses = check_contract(resolved.settings, report)
    held = sum(clause.holds for clause in clauses)
    fields = {"clauses": [asdict(clause) for clause in clauses]}
    return Outcome(f"{held} of {len(clauses)} clauses hold", fields, int(held < len(clauses)))
