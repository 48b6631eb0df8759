"""A second device for a machine that has none. Importing this changes the process for good.

Its tensors are plain ones whose values lie in host memory. As on a GPU, they do not mix with the
CPU's, NumPy cannot read them, and their backward pass runs on a thread of its own. It has no
streams, and its storages cannot be resized, so FSDP does not run on it.

An exception must not leave a backward hook. Torch's guard for a device written in Python calls
Python from a destructor while that exception is pending, which aborts the process.
"""

import traceback
import warnings
import weakref
from contextlib import contextmanager
from functools import partial

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten


class _Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("second", _Module())
DEVICE, _CPU = torch.device("second", 0), torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# The host needs these operators' results to go on, or to know the shape of the output.
_WAITING = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_INDEXING = ("aten::index", "aten::index_put_", "aten::_index_put_impl_")
_waits = []
_memory = {"now": 0, "peak": 0}


def peak_bytes(call):
    """The most that tensors on the device took during the call, beyond what they took before."""
    before = _memory["peak"] = _memory["now"]
    call()
    return _memory["peak"] - before


def _count(size):
    _memory["now"] += size
    _memory["peak"] = max(_memory.values())


@contextmanager
def refusing_to_wait():
    """Fail if anything in the block would have had to wait for a GPU."""
    _waits.append(found := [])
    try:
        yield
    finally:
        _waits.pop()
    if found:
        raise RuntimeError(f"{len(found)} synchronizing operations. The first:\n{found[0]}")


def _wait():
    for found in _waits:
        found.append("".join(traceback.format_stack(limit=10)))


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == DEVICE.type


def _alias(tensor, device):
    """The same memory, as a tensor on `device`."""
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), device, memory.nbytes()
    )
    storage.owner = memory
    if device == DEVICE:
        if not hasattr(memory, "owner"):  # Otherwise it is the device's own memory again.
            _count(memory.nbytes())
            weakref.finalize(memory, _count, -memory.nbytes())
        alias = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    else:
        alias = torch.empty(0, dtype=tensor.dtype, device=device)
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, alias, storage, *place)


def _on_host(value):
    if isinstance(value, torch.device):
        return _CPU
    if not _is_ours(value):
        return value
    # An empty one may be an output, which the operator resizes.
    return _alias(value, _CPU) if value.numel() else torch.empty(value.shape, dtype=value.dtype)


def _copy(source, target, non_blocking=False):
    if _is_ours(source) != _is_ours(target) and not non_blocking:
        _wait()
    _on_host(target).copy_(_on_host(source))
    return target


def _resize(tensor, size, memory_format=None):
    resized = _on_host(tensor).clone().resize_(size)
    if tensor.shape != resized.shape:
        tensor.data = _alias(resized, DEVICE)
    return tensor


def _compute(op, *args, **kwargs):
    name = op._schema.name
    if op.is_view or name == "aten::set_":
        return op.redispatch(_CPU_KERNEL, *args, **kwargs)
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    if name in _INDEXING:
        if any(i is not None and (i.is_cpu or i.dtype == torch.bool) for i in args[1]):
            _wait()
    elif any(each.is_cpu and each.ndim for each in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}.")
    elif any(tag in op.tags for tag in _WAITING):
        _wait()
    args = list(map(_rewrapped, args, op._schema.arguments))
    hosts = {id(each): _on_host(each) for each in tensors}
    args, kwargs = tree_map(
        lambda v: hosts[id(v)] if id(v) in hosts else _on_host(v), (args, kwargs)
    )
    result = op(*args, **kwargs)
    given = {id(hosts[id(each)]): each for each in tensors}

    def on_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        if (own := given.get(id(value))) is None:
            return _alias(value, DEVICE)
        if own.shape != value.shape:
            own.data = _alias(value, DEVICE)
        return own

    return tree_map(on_device, result)


def _rewrapped(value, parameter):
    """A number that torch had wrapped in a tensor reaches Python as a number again."""
    if str(parameter.type) != "Tensor" or not isinstance(value, int | float):
        return value
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


def _communicate(op, *args, **kwargs):
    """On gloo, which reads and writes the same memory."""
    result = op(*tree_map(_on_host, args), **kwargs)
    work = result[-1] if isinstance(result, tuple) else result
    torch.distributed.Work.unbox(work).wait()
    return (args[0], work) if isinstance(result, tuple) else work


def _cloned(storage, clone=torch.UntypedStorage.clone):
    """For `deepcopy`. Torch's own would ask for an allocator, and crash."""
    if storage.device.type != DEVICE.type:
        return clone(storage)
    return torch.empty(0, dtype=torch.uint8, device=DEVICE).set_(storage).clone().untyped_storage()


torch.UntypedStorage.clone = _cloned
_libraries = [torch.library.Library(space, "IMPL") for space in ("_", "aten", "c10d")]
_libraries[0].fallback(_compute, "PrivateUse1")
_libraries[1].impl(aten._copy_from.default, _copy, "PrivateUse1")
_libraries[1].impl(aten.resize_.default, _resize, "PrivateUse1")
for _op in (aten.empty.memory_format, aten.empty_strided.default, aten.native_batch_norm.default):
    _libraries[1].impl(_op, partial(_compute, _op), "PrivateUse1")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # These replace torch's own kernels.
    for _name in ("allreduce_", "broadcast_", "allgather_"):
        _op = getattr(torch.ops.c10d, _name).default
        _libraries[2].impl(_op, partial(_communicate, _op), "PrivateUse1")
