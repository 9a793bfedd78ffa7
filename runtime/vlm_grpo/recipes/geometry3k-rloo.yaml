# geometry3k-grpo with RLOO.
recipe: geometry3k-grpo
algorithm: rloo
advantage_epsilon: null
