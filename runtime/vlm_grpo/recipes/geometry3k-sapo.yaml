# geometry3k-grpo with SAPO.
recipe: geometry3k-grpo
algorithm: sapo
kl_penalty: null
epsilon_high: null
clip_ratio_dual: null
fsdp_reference_offload: null
