"""Records a `torch.export` program as a CUDA graph, which then runs in one launch."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import torch
from torch.export.passes import move_to_device_pass

from warptape.kernels.errors import WarptapeError
from warptape.kernels.models.runtimes.graph import Graph, in_one_line
from warptape.kernels.models.runtimes.torch_program import input_of, load_program

_TYPES = {"fp32": None, "fp16": torch.float16, "bf16": torch.bfloat16}


def capture(file: bytes, shape: tuple[int, ...], precision: str, stream: Any) -> Graph:
    """Its outputs are overwritten by the next call."""
    recorded = torch.cuda.CUDAGraph()
    try:
        with (
            torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)),
            torch.no_grad(),
            torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
            _exact_products(),
            torch.autocast("cuda", _TYPES[precision], enabled=precision != "fp32", cache_enabled=False),
            warnings.catch_warnings(action="ignore"),  # that a recurrent layer's weights are apart
        ):
            module = _on_gpu(load_program(file), is_exact=precision == "fp32")
            given = torch.zeros(shape, dtype=torch.float32, device="cuda")
            dtype = input_of(module).dtype
            _outputs(module, given.to(dtype))  # libraries set themselves up, which cannot be recorded
            # `torch.cuda.graph` would wait for the whole GPU, and so for any resident kernel.
            recorded.capture_begin(capture_error_mode="thread_local")
            try:
                outputs = _outputs(module, given.to(dtype))
            finally:
                recorded.capture_end()
    except Exception as error:  # its own errors share no class
        raise WarptapeError(
            f"PyTorch cannot run it on the GPU ({in_one_line(error)}): "
            'lower its batch, or set its device to "cpu"'
        ) from None
    return Graph("PyTorch", shape, _Replay(recorded, module, given, outputs, stream))


@contextmanager
def _exact_products() -> Iterator[None]:
    """A script that trains in this process has often turned TF32 on."""
    products = torch.backends.cuda.matmul
    if was_on := products.fp32_precision == "tf32":
        products.allow_tf32 = False  # the older setting, which sets the newer one too
    try:
        yield
    finally:
        if was_on:
            products.allow_tf32 = True


class _Replay:
    def __init__(self, recorded: Any, module: Any, given: Any, outputs: list[Any], stream: Any) -> None:
        self._recorded, self._stream = recorded, torch.cuda.ExternalStream(stream.ptr)
        self._weights_owner = module
        self._given, self._outputs = cupy.asarray(given), [cupy.asarray(output) for output in outputs]

    def __call__(self, values: Any) -> list[Any]:
        cupy.copyto(self._given, values)
        with torch.cuda.stream(self._stream):
            self._recorded.replay()
        return self._outputs


def _on_gpu(program: Any, is_exact: bool) -> Any:
    """Attention is one operator in the graph, for which PyTorch takes a fused kernel."""
    module = move_to_device_pass(program, "cuda").module(check_guards=False)
    aten = torch.ops.aten
    for part in (each for each in module.modules() if isinstance(each, torch.fx.GraphModule)):
        for node in list(part.graph.nodes):
            if node.target == aten._assert_tensor_metadata.default:  # of the CPU's types
                part.graph.erase_node(node)
            elif node.target == aten.view.default:  # the GPU's kernels may leave other strides
                node.target = aten.reshape.default
            elif is_exact and str(node.target).startswith(("aten.lstm.", "aten.gru.", "aten.rnn_")):
                node.target = _without_cudnn(node.target)
            elif node.target == aten.linear.default and not node.kwargs:
                _fuse_linear(node, may_take_relu=is_exact)
        part.recompile()
    return module


def _fuse_linear(node: Any, may_take_relu: bool) -> None:
    """Have the product's own kernel add the bias, and apply a ReLU that follows, as PyTorch's layers do."""
    node.target = _linear
    if may_take_relu and len(node.args) == 3 and node.args[2] is not None and len(node.users) == 1:
        (user,) = node.users
        if user.target == torch.ops.aten.relu.default:
            node.target, user.target = _linear_with_relu, torch.ops.aten.alias.default


def _linear(values: Any, *weights_and_bias: Any) -> Any:
    return torch.nn.functional.linear(values.contiguous(), *weights_and_bias)


def _linear_with_relu(values: Any, weights: Any, bias: Any) -> Any:
    rows = torch.ops.aten._addmm_activation(bias, values.reshape(-1, values.shape[-1]), weights.T)
    return rows.reshape(*values.shape[:-1], -1)


def _without_cudnn(operator: Callable[..., Any]) -> Callable[..., Any]:
    """Its recurrent layers are off by over 1e-5, even in FP32."""

    def exactly(*arguments: Any, **keywords: Any) -> Any:
        with torch.backends.cudnn.flags(enabled=False):
            return operator(*arguments, **keywords)

    return exactly


def _outputs(module: Any, given: Any) -> list[Any]:
    tensors = (output for output in module(given) if isinstance(output, torch.Tensor))
    return [each.float() if each.is_floating_point() else each for each in tensors]
