"""Makes torch's `meta` device as strict as a GPU: mixing it with CPU tensors fails, and every sync is recorded."""

import traceback
from contextlib import contextmanager
from unittest import mock

import torch
from avalanche.core import SupervisedPlugin
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from clbench.tools.speed.fake_tensors import collect_tensors, is_data_dependent, is_view, make_fake_outputs

META = torch.device("meta")
ATEN = torch.ops.aten
COPIES = (ATEN._to_copy.default, ATEN.copy_.default)


class SyncRecorder(SupervisedPlugin):
    """Records each host-device sync within a step. It must be the strategy's first plugin."""

    def __init__(self):
        super().__init__()
        self.is_in_step = False
        self.syncs = set()

    def before_training_iteration(self, strategy, **kwargs):
        self.is_in_step = True

    def record(self, description):
        if self.is_in_step:
            frames = [frame for frame in traceback.extract_stack() if "/torch/" not in frame.filename]
            caller = next(frame for frame in reversed(frames) if frame.filename != __file__)
            self.syncs.add(f"{description} at {caller.filename}:{caller.lineno}")


class _StrictOperations(TorchDispatchMode):
    def __init__(self, recorder):
        super().__init__()
        self.recorder = recorder

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = collect_tensors([args, list(kwargs.values())])
        if is_view(func) or not any(tensor.is_meta for tensor in tensors):
            if func in COPIES and kwargs.get("device") == META and not kwargs.get("non_blocking"):
                self.recorder.record("a blocking copy to the device")
            return func(*args, **kwargs)

        target = args[0].device if func is ATEN.copy_.default else kwargs.get("device") or META
        if func in COPIES and target != META:
            self.recorder.record("a copy to the CPU")
            return _run_on_cpu_ones(func, args, kwargs)
        if any(tensor.is_cpu and tensor.dim() > 0 for tensor in tensors):
            is_indexing = func.overloadpacket in (ATEN.index, ATEN.index_put, ATEN.index_put_) and args[0].is_meta
            assert func in COPIES or is_indexing, f"{func} mixes a tensor on the CPU with one on the device"
            self.recorder.record("a blocking copy to the device")
        if is_data_dependent(func, args):
            self.recorder.record(f"a device-to-host read by {func}")
            return tree_map_only(torch.Tensor, lambda tensor: tensor.to(META), _run_on_cpu_ones(func, args, kwargs))
        return make_fake_outputs(func, args, kwargs, target)


class _StrictFunctions(TorchFunctionMode):
    """Detects tensors that are created from Python values, which on `meta` dispatches no operation."""

    def __init__(self, recorder):
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        creates_tensor = func in (torch.tensor, torch.Tensor.new_tensor)
        if func is torch.Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            creates_tensor = any(isinstance(index, list) for index in indices)
        if creates_tensor and result.is_meta:
            self.recorder.record("a blocking copy to the device")
        return result


def _run_on_cpu_ones(func, args, kwargs):
    """Runs an operation on the CPU, with ones for the values that `meta` does not have."""

    def fill_with_ones(tensor):
        return torch.ones_like(tensor, device="cpu") if tensor.is_meta else tensor

    return func(*tree_map_only(torch.Tensor, fill_with_ones, args), **kwargs)


@contextmanager
def use_strict_meta_device():
    """Yields the SyncRecorder that records every sync within the block."""
    recorder = SyncRecorder()
    real_autocast = torch.autocast

    def autocast(device_type, *args, **kwargs):  # which `meta` lacks
        return real_autocast("cpu" if device_type == "meta" else device_type, *args, **kwargs)

    # On a GPU, a parameter stays the same object when its module is moved.
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        with (
            mock.patch("torch.autocast", autocast),
            mock.patch("torch.optim.adam._device_dtype_check_for_fused"),
            _StrictFunctions(recorder),
            _StrictOperations(recorder),
        ):
            yield recorder
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
