"""Looking inside any env or vector env: its wrappers and its sub-envs."""
