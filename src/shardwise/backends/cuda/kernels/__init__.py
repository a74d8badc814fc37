"""Triton kernels. A `tl.tensor` parameter is a pointer or a number; one in capitals is fixed when compiling."""

import triton

triton.knobs.language.default_fp_fusion = True  # Triton 3.9 warns that this will stop being its default
