"""The voxrt command and the profiler."""
