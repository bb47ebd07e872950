"""The arithmetic that single-env and vector wrappers share: running statistics and frame stacks."""
