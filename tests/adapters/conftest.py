import os

# Tianshou compiles its return estimators with Numba, which takes far longer than these tests spend in them.
os.environ.setdefault("NUMBA_DISABLE_JIT", "1")
