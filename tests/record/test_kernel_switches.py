"""Each of torch's global switches is in a call's key, or is known to change no kernel."""

import re
import warnings
from contextlib import contextmanager

import pytest
import torch

from dy2st import to_static
from sot import min_graph_size_guard
from sot.private_torch import switches
from sot.record import keys

C = torch._C

IN_THE_KEY_BY_ANOTHER_NAME = """
    _get_fp32_precision_getter _get_sdp_priority_order _get_cublas_allow_tf32 _get_cudnn_allow_tf32
    _get_onednn_allow_tf32 _get_float32_matmul_precision _cuda_getDevice
"""
HARMLESS = {
    "it is a fact of the build or of its arguments": """
        _get_accelerator _get_all_dtypes _get_blas_default_backend _get_cpu_capability _get_schema
        _get_constant_bool_symnode _get_cudnn_batch_norm_reserve_space_size _get_nested_int
        _get_custom_class_python_wrapper _get_operation_overload _get_privateuse1_backend_name
        _get_tensor_metadata _get_cpp_backtrace _get_thread_name _get_obj_in_tls _get_cudnn_version
        _cuda_getArchFlags _cuda_getCompiledVersion _cuda_getDeviceCount _cuda_getHipblasltVersion
    """,
    "a call under such a mode runs eagerly": """
        _get_dispatch_mode _get_dispatch_stack_at _get_function_stack_at _get_tracing_state
        _get_torch_function_state
    """,
    "it concerns TorchScript": r"""
        _get_caught_jit_\w+ _get_file_format _get_graph_executor_optimize _get_mobile_\w+
        _get_max_operator_version _get_model_\w+ _get_module_info_from_flatbuffer _get_upgrader\w+
        _get_operator_version_map _get_value_trace _get_version_calculator_flag
    """,
    "it only decides whether to warn": r"_get_backcompat_\w+ _get_warnAlways",
    "no plan holds what it acts on: custom operators, DTensors, quantized tensors or syncs": r"""
        _get_autograd_fallback_mode _get_DTensor_\w+ _get_dtensor_\w+ _get_graph_exec_group
        _get_qengine _cuda_get_sync_debug_mode
    """,
    "it concerns memory or streams": r"""
        _cuda_getAllocator\w* _cuda_getCheckpointState _cuda_getCurrent\w+ _cuda_getDefaultStream
        _cuda_getMemory\w+ _cuda_getStreamFromExternal _cuda_get_conv_benchmark_empty_cache
    """,
    "it steers how kernels are tuned, and the recording has done that": r"_cuda_tunableop_get_\w+",
    "graphs are not used on ROCm": "_get_rocm_fa_preferred_backend",
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def test_every_getter_is_in_the_key_or_harmless(device):
    getters = filter(
        re.compile(r"_get_|_cuda_get|_cuda_tunableop_(get|.*is_enabled)").match, dir(C)
    )
    known = " ".join([*switches.COMMON, *switches.ON_CUDA, IN_THE_KEY_BY_ANOTHER_NAME])
    pattern = re.compile("|".join(" ".join([known, *HARMLESS.values()]).split()))
    assert [name for name in getters if not pattern.fullmatch(name)] == []


def _setting(read, write, other=None):
    @contextmanager
    def flipped():
        before = read()
        write(not before if other is None else other)
        try:
            yield
        finally:
            write(before)

    return flipped


def _pair(write):
    return lambda value: write(*value)


def _determinism(warn_only):
    C._set_deterministic_algorithms(C._get_deterministic_algorithms(), warn_only=warn_only)


def _default_device(name):
    with warnings.catch_warnings(action="ignore"):
        torch.set_default_tensor_type(f"torch.{'cuda.' * (name == 'cuda')}FloatTensor")


def _flip(getter):
    """Most setters have their getter's name, and most switches are on or off."""
    setter = re.sub(r"_get_(\w+)_sdp_enabled", r"_set_sdp_use_\1", getter).replace("_get", "_set")
    write, other = {
        "_get_deterministic_algorithms_warn_only": (_determinism, None),
        "_get_default_device": (_default_device, "cuda"),
        "_get_cudnn_depthwise_kernel": (None, "native"),
        "_cuda_get_cudnn_benchmark_limit": (None, 3),
        "_get_blas_preferred_backend": (None, C._BlasBackend.Cublaslt),
        "_get_linalg_preferred_backend": (None, C._LinalgBackend.Cusolver),
        "_cuda_getCublasWorkspaceSize": (None, 1 << 22),
        "_cuda_getCublasLtWorkspaceSize": (None, 1 << 18),
        "_get_sm_carveout_experimental": (None, 8),
        "_cuda_tunableop_is_enabled": (torch.cuda.tunable.enable, None),
        "_cuda_tunableop_tuning_is_enabled": (torch.cuda.tunable.tuning_enable, None),
    }.get(getter, (None, None))
    write = write or getattr(C, setter)
    if re.fullmatch(r"_get_cublas_allow_\w+_reduction", getter):
        write, other = _pair(write), (False, True)
    return _setting(getattr(C, getter), write, other)


def _keys(runtime, device):
    inputs = (torch.ones(1, device=device),)
    return keys.describe(inputs, b"\0"), runtime.describe(inputs, b"\0")


def assert_changes_both_keys(runtime, device, flipped):
    before = _keys(runtime, device)
    with flipped():
        during = _keys(runtime, device)
    assert [one != other for one, other in zip(before, during, strict=True)] == [True, True]
    assert _keys(runtime, device) == before


@pytest.mark.parametrize("getter", switches.COMMON + switches.ON_CUDA)
def test_a_switch_changes_the_key(runtime, device, getter):
    needs_cuda = getter in (*switches.ON_CUDA, "_get_default_device")
    if not hasattr(C, getter) or (needs_cuda and device == "cpu"):
        pytest.skip("this release or device has no such switch")
    flipped = _flip(getter)
    try:
        with flipped():
            pass
    except RuntimeError as error:
        pytest.skip(f"this machine cannot flip it: {error}")
    assert_changes_both_keys(runtime, device, flipped)


@pytest.mark.parametrize("operation", ["matmul", "conv", "rnn"])
def test_a_precision_changes_the_key(runtime, device, operation):
    where = "cuda" if device == "cuda" else "mkldnn", operation
    other = "ieee" if C._get_fp32_precision_getter(*where) == "tf32" else "tf32"
    flipped = _setting(
        lambda: C._get_fp32_precision_getter(*where),
        lambda value: C._set_fp32_precision_setter(*where, value),
        other,
    )
    assert_changes_both_keys(runtime, device, flipped)


def test_flushing_denormals_changes_the_key(runtime, device):
    if not torch.set_flush_denormal(False):
        pytest.skip("this processor cannot flush them")
    assert_changes_both_keys(runtime, device, _setting(lambda: False, torch.set_flush_denormal))


@pytest.mark.gpu
def test_the_default_tensor_type_is_seen_by_python_code_too(backend):
    def function(x):
        made = torch.ones(2)
        return x.sin() + made.is_cuda, made

    run, x = to_static(function, backend="cudagraph"), torch.ones(2, device="cuda")
    with min_graph_size_guard(0):
        for mode in (_flip("_get_default_device"), warnings.catch_warnings) * 2:
            with mode():
                for _ in range(4):
                    torch.testing.assert_close(run(x), function(x))
