from vlm_grpo.cli.main import run

run()
