from dataclasses import asdict

from vlm_grpo.cli.command import resolve_and_report
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, Outcome


def help_text() -> str:
    return """\
usage: vlm-grpo contract --model_name_or_path MODEL [--model_adapter FILE.py] [--json] [MODEL SETTINGS]

Check the code of a model family against the model's own forward pass, in fp32, on generated images.
Each check is called a clause. The exit status is 1 if a clause fails. The main clauses are:

  alone = batched       A prompt gets the same replies, log-probs and gradients alone as in a batch.
  sampler = plain       The sampler's log-probs match those of the model's own forward pass.
  fast = plain          The learner's log-probs and gradients match those of the model's own forward pass.
  the image matters     Swapping the image changes the log-probs.
  frozen stays frozen   An update does not change a frozen vision tower or projector.

The command needs about 30 bytes of memory per parameter, so use the family's smallest model or a tiny
random model."""


def run(arguments: list[str], console: Console) -> Outcome:
    resolved = resolve_and_report(arguments, console)
    resolved.require("model_name_or_path")
    from vlm_grpo.tools.check.contract import Clause, check_contract

    def report(clause: Clause) -> None:
        if clause.holds:
            console.say(f"{clause.name}: {clause.evidence}")
        else:
            fix = "Fix the model family's code. The model-modules page says which method each clause tests."
            console.report(Finding("error", "contract-broken", f"{clause.name} fails: {clause.evidence}.", fix))

    clauses = check_contract(resolved.settings, report)
    held = sum(clause.holds for clause in clauses)
    fields = {"clauses": [asdict(clause) for clause in clauses]}
    return Outcome(f"{held} of {len(clauses)} clauses hold", fields, int(held < len(clauses)))
