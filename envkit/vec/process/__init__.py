"""Envs in other processes: starting those, giving them the user's program, and hearing what they say."""
