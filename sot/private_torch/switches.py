"""The global switches that change a kernel, its result or its errors.

`csrc/switches.h` reads the same ones natively. A test flips each, and fails on a getter of the
installed torch that is neither here nor known to be harmless.
"""

import math
import warnings
from functools import partial
from typing import Any

import torch

_C: Any = torch._C

COMMON = """
    _get_deterministic_algorithms _get_deterministic_algorithms_warn_only
    _get_deterministic_fill_uninitialized_memory _get_default_device _get_mkldnn_enabled
    _get_mkldnn_deterministic _get_nnpack_enabled _get_cpu_allow_fp16_reduced_precision_reduction
    _get_flash_sdp_enabled _get_math_sdp_enabled _get_math_sdp_allow_fp16_bf16_reduction
""".split()
ON_CUDA = """
    _get_cudnn_enabled _get_cudnn_benchmark _cuda_get_cudnn_benchmark_limit _get_cudnn_deterministic
    _get_cudnn_depthwise_kernel _get_miopen_immediate _get_mem_efficient_sdp_enabled
    _get_cudnn_sdp_enabled _get_fa3_sdp_enabled _get_overrideable_sdp_enabled
    _get_cublas_allow_fp16_reduced_precision_reduction _get_cublas_allow_fp16_accumulation
    _get_cublas_allow_bf16_reduced_precision_reduction _get_cublaslt_prefer_grouped_gemm
    _get_blas_preferred_backend _get_linalg_preferred_backend _get_sm_carveout_experimental
    _cuda_tunableop_is_enabled _cuda_tunableop_tuning_is_enabled _cuda_getCublasWorkspaceSize
    _cuda_getCublasLtWorkspaceSize
""".split()


def _readers(names: list[str], backend: str) -> list[Any]:
    """Not every release or build has every switch."""
    operations = "matmul", "conv", "rnn"
    precisions = [partial(_C._get_fp32_precision_getter, backend, op) for op in operations]
    return [*[getattr(_C, name) for name in names if hasattr(_C, name)], *precisions]


_COMMON, _ON_CUDA = _readers(COMMON, "mkldnn"), _readers(ON_CUDA, "cuda")
_DENORMAL = math.ulp(0.0)
_warning_filters = getattr(warnings, "_get_filters", lambda: warnings.filters)


def _raising_filters() -> tuple[Any, ...]:
    """The warning filters up to the last one that raises.

    A recording that succeeds under these shows that none of its calls warns in a way that raises.
    """
    filters = list(_warning_filters())
    while filters and filters[-1][0] != "error":
        filters.pop()
    return tuple(filters)


def kernel_switches() -> tuple[Any, ...]:
    readers = _COMMON + _ON_CUDA if torch.cuda.is_initialized() else _COMMON
    flushes_denormals = _DENORMAL * 2 == 0  # torch has no getter for it
    others = *_C._get_sdp_priority_order(), flushes_denormals, _raising_filters()
    return *[read() for read in readers], *others
