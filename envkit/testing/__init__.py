"""Checks, scripted envs and Hypothesis strategies for testing wrappers and vector envs."""
