"""Vector envs, their wrappers, and the first-ready pool."""
