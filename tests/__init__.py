import atexit
import gc

# Tracing makes objects by the million. This is here so that child processes that import a helper share it.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
