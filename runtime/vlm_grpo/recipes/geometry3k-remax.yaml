# geometry3k-grpo with ReMax.
recipe: geometry3k-grpo
algorithm: remax
advantage_epsilon: null
