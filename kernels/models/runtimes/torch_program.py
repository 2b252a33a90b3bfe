"""Loads a `torch.export` file, and says whether the GPU can serve it."""

import io
import logging
from typing import Any

from warptape.kernels.errors import WarptapeError
from warptape.kernels.models.runtimes.graph import in_one_line
from warptape.kernels.models.runtimes.torch_archive import plain_copy


def load_program(file: bytes) -> Any:
    archive = plain_copy(file)
    try:
        import torch
    except ImportError:
        raise WarptapeError(
            "PyTorch is not installed: add the extra `torch`, or `pip install torch`"
        ) from None
    own_log = logging.getLogger("torch.export")
    was_disabled, own_log.disabled = own_log.disabled, True  # it logs a traceback before it raises
    try:
        return torch.export.load(io.BytesIO(archive))
    except Exception as error:  # its own errors share no class
        raise WarptapeError(f"PyTorch {torch.__version__} cannot load it: {in_one_line(error)}") from None
    finally:
        own_log.disabled = was_disabled


def input_of(module: Any) -> Any:
    """A stand-in, with its shape and type."""
    (example,) = (node.meta["val"] for node in module.graph.find_nodes(op="placeholder"))
    return example


def gpu_obstacle(module: Any) -> str:
    import torch

    if input_of(module).dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return "its input is not of float32 or narrower floats"
    from_input = set(module.graph.find_nodes(op="placeholder"))
    for node in module.graph.nodes:
        if from_input.isdisjoint(node.all_input_nodes):
            continue
        name, value = str(node.target), node.meta.get("val")
        if name in ("cond", "while_loop") or name.startswith(
            ("aten.item", "aten.nonzero", "aten.masked_select")
        ):
            return "its values decide its branches or shapes, which a CUDA graph cannot follow"
        if not isinstance(value, torch.SymInt):
            from_input.add(node)
        is_cast = name.startswith(
            ("aten.to.", "aten._to_copy", "aten.type_as", "aten.bucketize", "aten.searchsorted")
        )
        if is_cast and value.dtype in (torch.int32, torch.int64):
            return "it makes indices of its inputs, and one out of range would stop the whole GPU"
    return "" if torch.backends.cuda.is_built() else "this build of PyTorch has no CUDA"
