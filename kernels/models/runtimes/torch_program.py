"""Loads a `torch.export` file, and says whether the GPU can serve it."""

import io
import logging
from typing import Any

from warptape.kernels.errors import WarptapeError
from warptape.kernels.models.runtimes.graph import in_one_line
from warptape.kernels.models.runtimes.torch_archive import plain_copy

_ASSERTING = ("aten._assert_async.", "aten.binary_cross_entropy.", "aten.multinomial.")
_NEVER_INDEXING = ("output", "aten.to.", "aten._assert_tensor_metadata.", "aten.sym_size.")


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
    obstacle = _obstacle_in(module, set(module.graph.find_nodes(op="placeholder")))
    return obstacle or ("" if torch.backends.cuda.is_built() else "this build of PyTorch has no CUDA")


def _obstacle_in(module: Any, from_input: set[Any]) -> str:
    """Follows the values of the input through a graph, from the nodes that have them at its start."""
    for node in module.graph.nodes:
        name, sources = str(node.target), node.all_input_nodes
        if name.startswith("aten.new_") or "_like." in name:  # these read only a shape
            continue
        if not (sources := from_input.intersection(sources[:1] if "_as." in name else sources)):
            continue
        if obstacle := _obstacle_at(node, sources):
            return obstacle
        if name.startswith("wrap_with_"):  # a block under `no_grad` or `autocast` is a graph of its own
            inner = getattr(module, node.all_input_nodes[0].target)
            takers = inner.graph.find_nodes(op="placeholder")
            pairs = zip(takers, node.args[-len(takers) :], strict=True)
            if obstacle := _obstacle_in(inner, {taker for taker, given in pairs if given in sources}):
                return obstacle
        if name != "aten.sym_size.int":
            from_input.add(node)
    return ""


def _obstacle_at(node: Any, sources: set[Any]) -> str:
    import torch
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    name, value = str(node.target), node.meta.get("val")
    has_unknown_size = isinstance(value, torch.Tensor) and has_free_unbacked_symbols(value)
    if name in ("cond", "while_loop", "aten.item.default") or has_unknown_size:
        return "its values decide its branches or shapes, which a CUDA graph cannot follow"
    if name.startswith(_ASSERTING):
        return "it asserts something of its inputs, and a failure would stop the whole GPU"
    types = {getattr(source.meta.get("val"), "dtype", None) for source in sources}
    is_harmless = name.startswith(_NEVER_INDEXING) or torch.Tag.pointwise in getattr(node.target, "tags", ())
    if types & {torch.int32, torch.int64} and not is_harmless:
        return "it makes indices of its inputs, and one out of range would stop the whole GPU"
    return ""
