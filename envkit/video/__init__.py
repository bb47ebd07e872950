"""Rendering one env of a vector env, and writing its frames to a file."""
