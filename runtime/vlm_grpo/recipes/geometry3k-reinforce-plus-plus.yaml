# geometry3k-grpo with Reinforce++.
recipe: geometry3k-grpo
algorithm: reinforce_plus_plus
advantage_epsilon: null
