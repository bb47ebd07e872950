"""What single-env and vector wrappers share: running statistics, freezing them, and frame stacks."""
