"""The factories: from an id to an env, a vector env or a pool."""

from envkit.make.factories import make_env, make_pool, make_vec

__all__ = ["make_env", "make_pool", "make_vec"]
