"""The built-in sampler, which decodes with the policy itself."""
