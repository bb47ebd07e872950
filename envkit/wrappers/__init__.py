"""Environment wrappers. Each takes `env` first and can be rebuilt from `env.spec`."""
