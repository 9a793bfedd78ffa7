# geometry3k-grpo with CISPO.
recipe: geometry3k-grpo
algorithm: cispo
clip_ratio_dual: null
