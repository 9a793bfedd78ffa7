from torch import Tensor


def grpo_advantages(rewards: Tensor, eps: float = 1e-4) -> Tensor:
    """(reward - mean) / (sample deviation + eps) within each row of [groups, completions]."""
    # Measured from the first reward, equal rewards give exactly 0; their rounded mean need not equal them.
    shifted = rewards - rewards[:, :1]
    return (shifted - shifted.mean(dim=1, keepdim=True)) / (shifted.std(dim=1, keepdim=True) + eps)
