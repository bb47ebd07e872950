"""Looking inside any env or vector env: its wrappers, its sub-envs, its monitors and its normalisers."""
