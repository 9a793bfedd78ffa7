# geometry3k-grpo with GSPO.
recipe: geometry3k-grpo
algorithm: gspo
kl_penalty: null
fsdp_reference_offload: null
