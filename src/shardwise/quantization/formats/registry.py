"""The weight formats, by name."""

from shardwise.quantization.formats.fp4 import MXFP4, NVFP4
from shardwise.quantization.formats.fp8 import FP8
from shardwise.quantization.formats.ggml import GGML_FORMATS
from shardwise.quantization.formats.integers import INT4, INT8, SEARCHED_INTEGERS
from shardwise.quantization.formats.lut4 import LUT4
from shardwise.quantization.formats.nf4 import NF4

FORMATS = {each.name: each for each in (INT8, INT4, FP8, MXFP4, NVFP4, *SEARCHED_INTEGERS, LUT4, NF4, *GGML_FORMATS)}
