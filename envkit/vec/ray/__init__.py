"""Shards in Ray actors. Nothing here is imported until `backend="ray"` is asked for."""
