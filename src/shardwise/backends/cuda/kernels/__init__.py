"""Triton kernels. A `tl.tensor` parameter is a pointer or a number; one in capitals is fixed when compiling.

Triton 3.6, which comes with torch 2.11, cannot compare a tuple that holds a None, so those have a constant beside them.
"""

import triton

triton.knobs.language.default_fp_fusion = True  # Triton 3.9 warns that this will stop being its default
