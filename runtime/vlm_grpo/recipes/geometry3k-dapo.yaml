# geometry3k-grpo with DAPO.
recipe: geometry3k-grpo
algorithm: dapo
kl_penalty: null
prompts_per_round: 128
filter_low: 0.01
filter_high: 0.99
fsdp_reference_offload: null
