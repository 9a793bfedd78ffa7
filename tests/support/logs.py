"""Made-up runs, printed as each trainer prints them. The numbers are synthetic; the forms follow their sources."""

import json
import random

import yaml

from tests.support.running import succeed

RAY = "\x1b[36m(Runner pid=4021)\x1b[0m "


def curve(start, end, steps=30, noise=0.03, seed=0):
    generator = random.Random(seed)
    return [max(0, start + (end - start) * n / (steps - 1) + generator.gauss(0, noise)) for n in range(steps)]


def steps_of(accuracy, form=None, **more):
    """Each of `more` is a number, or a list with one for each step."""
    rows = []
    for n, right in enumerate(accuracy):
        shape = form[n] if form else 1.0
        row = {"loss": 0.0, "grad_norm": 1.5, "learning_rate": 1e-6, "completion_length": 90.0 + n % 7}
        row |= {"rewards/accuracy": right, "rewards/format": shape, "reward": right + shape}
        row |= {"reward_std": 0.2, "kl": 0.001 * n}
        rows.append(row | {name: value[n] if isinstance(value, list) else value for name, value in more.items()})
    return rows


RUNS = {
    "learning": steps_of(curve(0.3, 0.6), curve(0.5, 1, seed=1)),
    "format_only": steps_of(curve(0.3, 0.3), curve(0.1, 1, seed=1)),
    "no_signal": steps_of([0.0] * 30, [0.0] * 30, reward_std=0.0, grad_norm=0.0, kl=0.0),
    "diverged": steps_of(curve(0.3, 0.6, 24) + [0.0] * 6, [1.0] * 24 + [0.0] * 6),
    "too_early": steps_of(curve(0.3, 0.6, 5)),
}


def _with_bars(rows, every=1):
    text = "Loading checkpoint shards: 100%|██████████| 2/2 [00:01<00:00,  1.2it/s]\n"
    for n, row in enumerate(rows, start=1):
        bar = f"\r{n:3d}%|▍   | {n * every}/4000 [01:53<2:41:37, 24.23s/it]"
        text += f"{bar}Invalidate trace cache @ step 0 and module 4312: cache has only 0 modules\n"
        text += f"\r      \r{row | {'epoch': 0.01}}\n{bar}"
    return text + "\n"


def vlm_r1(rows, every=1):
    renamed = [{f"{k}_reward" if k.startswith("rewards/") else k: v for k, v in row.items()} for row in rows]
    return _with_bars(renamed, every)


def _trl_row(row):
    row = {f"{name}/mean" if name.startswith("rewards/") else name: value for name, value in row.items()}
    row["completions/mean_length"] = row.pop("completion_length")
    return row | {"rewards/accuracy/std": 0.1, "frac_reward_zero_std": float(row["reward_std"] == 0)}


def trl(rows):
    """transformers 5 prints the numbers as strings."""
    return _with_bars([{name: f"{value:.4g}" for name, value in _trl_row(row).items()} for row in rows])


def trainer_state(rows):
    history = [_trl_row(row) | {"step": n} for n, row in enumerate(rows, start=1)]
    return json.dumps({"best_metric": None, "log_history": history, "max_steps": 4000}, indent=2)


def _easyr1_row(row):
    return {
        "actor": {"grad_norm": row["grad_norm"], "kl_loss": row["kl"], "lr": 1e-6, "pg_loss": row["loss"]},
        "critic": {"advantages": {"max": 5 * row["reward_std"], "mean": 0.0}, "score": {"mean": row["reward"]}},
        "response_length": {"clip_ratio": 0.0, "mean": row["completion_length"]},
        "reward": {"accuracy": row["rewards/accuracy"], "format": row["rewards/format"], "overall": row["reward"]},
        "timing_s": {"gen": 40.0, "step": 100.0},
    }


def easyr1(rows):
    blocks = ["Config\ndata:\n  max_prompt_length: 2048", "Step 0\nval:\n  accuracy_reward: 0.25"]
    for n, row in enumerate(rows, start=1):
        blocks += ["[output] To solve it:\nStep 1\nradius: 4", f"Step {n}\n{yaml.dump(_easyr1_row(row))}"]
    text = "".join(f"{RAY}{line}\n" for block in blocks for line in block.split("\n"))
    other = (
        "\x1b[36m(WorkerDict pid=77, ip=10.0.0.2)\x1b[0m used: 31.5\x1b[32m [repeated 7x across cluster]\x1b[0m\n"
    )
    return text.replace(f"{RAY}reward:\n", f"{RAY}reward:\n{other}")


def easyr1_file(rows):
    return "".join(json.dumps({"step": n, **_easyr1_row(row)}) + "\n" for n, row in enumerate(rows, start=1))


def verl(rows):
    def line(n, row):
        values = {"reward/accuracy": row["rewards/accuracy"], "reward/format": row["rewards/format"]}
        values |= {"critic/score/mean": row["reward"], "critic/advantages/max": row["reward_std"]}
        return f"{RAY}step:{n} - " + " - ".join(f"{name}:{value:.3f}" for name, value in values.items()) + "\n"

    return "".join(line(n, row) for n, row in enumerate(rows, start=1))


def plain_verl(rows):
    """verl logs the total alone, and rounds the learning rate to 0."""
    text = ""
    for n, row in enumerate(rows, start=1):
        values = {"actor/grad_norm": row["grad_norm"], "actor/lr": 1e-6, "critic/score/mean": row["reward"]}
        values |= {"critic/advantages/max": row["reward_std"], "timing_s/gen": 20}
        text += f"{RAY}step:{n} - " + " - ".join(f"{name}:{value:.3f}" for name, value in values.items()) + "\n"
    return text


def swift_file(rows, every=1):
    numbered = ({"global_step/max_steps": f"{n * every}/4000"} for n in range(1, len(rows) + 1))
    return "".join(json.dumps(_trl_row(row) | step) + "\n" for row, step in zip(rows, numbered, strict=True))


def swift(rows):
    """Its bar has a caption, and its rows carry their own step."""
    return "".join(
        f"Train:   1%|▏ | {n}/4000 [00:10<9:00:00]\r{_trl_row(row) | {'global_step/max_steps': f'{n}/4000'}}\n"
        for n, row in enumerate(rows, start=1)
    )


def megatron_swift(rows):
    def line(n, row):
        spaced = {"grad_norm": "grad norm", "learning_rate": "learning rate"}
        fields = "".join(f" {spaced.get(name, name)}: {value:.6E} |" for name, value in _trl_row(row).items())
        return f" [2026-01-05 10:00:00] iteration {n:8d}/{4000:8d} | consumed samples: {64 * n:12d} |{fields}\n"

    return "".join(line(n, row) for n, row in enumerate(rows, start=1))


def xtuner(rows):
    return "".join(
        f"[XTuner][RLTrainer][2026-01-05 10:00:00][INFO] Train step {n}/45\n"
        f"Train step {n} finished and timing listed:\n - {'step':<25}: 61.20s \n"
        f"Train step {n} data statistics:\n- {'rewards/mean':<25}: {row['rewards/accuracy']:.4f}\n"
        f"- {'advantages/max':<25}: {row['reward_std']:.4f} \n"
        f"Train step {n} throughput statistics:\n- {'training_tgs':<25}: 900.0000\n"
        f"[XTuner][RLTrainer][2026-01-05 10:00:00][INFO] Eval: accuracy: 0.5000\n"
        for n, row in enumerate(rows, start=1)
    )


def xtuner_file(rows):
    """Rows of optimizer steps, on a counter of their own, lie between the summaries."""
    records = []
    for n, row in enumerate(rows, start=1):
        records += [{"train_metrics/worker_0/grad_norm": 1.0, "step": 4 * n + part} for part in range(4)]
        summary = {"response/rewards/mean": row["rewards/accuracy"], "response/advantages/max": row["reward_std"]}
        summary |= {"response/response_len/mean": row["completion_length"], "eval/accuracy": 0.5}
        records.append(summary | {"mismatch/mismatch_k3_kl": 0.0004, "time/step": 60.0, "step": n})
    return "".join(json.dumps(record) + "\n" for record in records)


def traceback(error, *functions):
    frames = "".join(f'  File "/site/x.py", line 7, in {name}\n    call()\n' for name in ("<module>", *functions))
    return f"Traceback (most recent call last):\n{frames}{error}\n"


def prefixed(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.split("\n")[:-1])


def diagnosed(folder, text):
    path = folder / "train.log"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return succeed("diagnose", path)


def run_folder(path, rows, findings=(), finished=False, **settings):
    """One of our run folders, with these metrics."""
    path.mkdir(parents=True, exist_ok=True)
    (path / "run.json").write_text(json.dumps({"format_version": 1, "finished": finished}))
    (path / "config.yaml").write_text(yaml.dump({"num_generations": 8, "prompts_per_step": 4, **settings}))
    lines = [json.dumps({"step": n, **row}).replace("NaN", "null") for n, row in enumerate(rows, start=1)]
    (path / "metrics.jsonl").write_text("".join(f"{line}\n" for line in lines))
    if findings:
        (path / "findings.jsonl").write_text("".join(json.dumps(finding) + "\n" for finding in findings))
    return path
