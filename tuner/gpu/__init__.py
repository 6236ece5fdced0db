"""Kernels, compiling, checking and timing: the only layer that imports Triton or torch."""

# The command line sets this. Its own process launches nothing, but a user's program may.
is_command = False
