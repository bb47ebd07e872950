"""Wrappers for any Gymnasium vector env. `envkit.vec` exports them."""
