"""Float32 kernels for a CPU, in C. They are compiled for the machine at first use.

On a small model, PyTorch spends more time between its operators than in them, and its attention leaves the wide vector
units of AMD processors unused. Where there is no C compiler, PyTorch's operators are used all the same.
"""
