"""Float8Tensor: FP8 bytes and their scales, standing for a high-precision tensor."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._torch.dtensors import local_shard, map_local, waited
from ._torch.internals import (
    TO_COPY,
    UNSAFE_VIEW,
    no_torch_function,
    plain_tangent,
    tree_leaves,
    tree_map_only,
    with_shape,
    wrapper_of,
    written_by,
)
from .cast.opaque import graph_node
from .cast.operands import Producer, Quantized, Target, as_matrix
from .cast.quantize import dequantize, quantize
from .cast.tiles import refine_scale
from .gemm.matmul import matmul_any_tiles
from .recipe import WHOLE, Cast, Recipe, Tile, resolve_recipe

aten = torch.ops.aten


class Guard(NamedTuple):
    """On a cast that the user did not ask for, whose rounded values must not pass for the original's."""

    message: str
    # Given the tensor, and whether the operation stores it in another or averages it.
    is_lifted: Callable[[Tensor, bool], bool] | None = None


class Float8Tensor(Tensor):
    """A read-only tensor held at one byte an element. Its `dtype` is that of the tensor it stands for.

    Products of two of them run in FP8, views stay in FP8, and any other operation works on the
    dequantised values. Scales tile the matrix whose rows are all the leading dimensions.
    """

    fp8: Tensor
    scale: Tensor
    scale_tile: Tile
    guard: Guard | None
    # What its producer keeps for backward anyway, if the values can be worked out from that.
    origin: Producer | None = None

    def __new__(
        cls, fp8: Tensor, scale: Tensor, tile: Tile, dtype: torch.dtype, guard: Guard | None = None
    ) -> "Float8Tensor":
        self = wrapper_of(cls, fp8, dtype)
        self.fp8, self.scale, self.scale_tile, self.guard = fp8, scale, tile, guard
        return self

    __torch_function__ = no_torch_function

    @classmethod
    def from_matrix(cls, matrix: Quantized, shape: tuple[int, ...], dtype: torch.dtype) -> "Float8Tensor":
        return cls(matrix.data.reshape(shape), matrix.scale, matrix.tile, dtype)

    def alike(
        self, fp8: Tensor, scale: Tensor, tile: Tile, dtype: torch.dtype | None = None
    ) -> "Float8Tensor":
        return Float8Tensor(fp8, scale, tile, dtype or self.dtype, self.guard)

    def check_guard(self, stores: bool = False) -> None:
        if self.guard and self._is_guarded(stores):
            raise RuntimeError(self.guard.message)

    def _is_guarded(self, stores: bool = False) -> bool:
        return self.guard is not None and not (self.guard.is_lifted and self.guard.is_lifted(self, stores))

    def matrix(self) -> Quantized:
        return Quantized(as_matrix(self.fp8), self.scale, self.scale_tile)

    def dequantize(self) -> Tensor:
        """The values as a plain tensor. Gradients pass straight through."""
        return _dequantize(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"Float8Tensor(shape={tuple(self.shape)}, dtype={self.dtype}, format={self.fp8.dtype}, "
            f"tile={self.scale_tile}, device={self.device})"
        )

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        # As it stands now. A compiler traces again if that changes.
        guard = Guard(self.guard.message) if self.guard and self._is_guarded() else None
        return ["fp8", "scale"], (self.scale_tile, self.dtype, guard)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: Any, size: Any, stride: Any
    ) -> "Float8Tensor":
        return Float8Tensor(inner["fp8"], inner["scale"], *context)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.check_guard(stores=True)
        # Plain pickle cannot read FP8 storage back.
        fields = (self.fp8.view(torch.uint8), self.fp8.dtype, self.scale, self.scale_tile, self.dtype)
        return _unpickle, (*fields, self.requires_grad, isinstance(self, nn.Parameter))

    def __coerce_tangent_metadata__(self) -> Tensor:
        """A compiled graph that returns a Float8Tensor gets a plain gradient back."""
        return plain_tangent(self.new_empty(self.shape))

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        # Always a new object: only then does AOTAutograd put the plain gradient above into a DTensor.
        return super().contiguous(memory_format=memory_format).view(self.shape)

    def __coerce_same_metadata_as_tangent__(self, context: Any, expected_type: type | None = None) -> Any:
        """An FP8 gradient that reaches a graph compiled for a plain one."""
        return _values(self) if expected_type is Tensor else None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if handler := _HANDLERS.get(func):
            result = handler(func, *args, **kwargs)
        else:
            # Under inference mode, linear, matmul and reshape arrive whole.
            result = func.decompose(*args, **kwargs)
            if result is NotImplemented and func.is_view:
                result = _view(func, *args, **kwargs)
        if result is not NotImplemented:
            return result
        written = written_by(func, args, kwargs)
        if any(isinstance(tensor, Float8Tensor) for tensor in written):
            raise NotImplementedError(f"{func} would write to a Float8Tensor; call .dequantize() first")
        stores = bool(written) or func.overloadpacket in _AVERAGING
        args, kwargs = tree_map_only(Float8Tensor, lambda each: plain(each, stores), (args, kwargs))
        return func(*args, **kwargs)


def to_float8(tensor: Tensor, cast: Cast | Recipe | str = "rowwise") -> Float8Tensor:
    """Casts with the tensor's current amax. A recipe stands for its input cast. Gradients pass through."""
    if not tensor.is_floating_point():
        raise TypeError(f"to_float8 takes a floating-point tensor, got {tensor.dtype}")
    return _to_float8(tensor, cast if isinstance(cast, Cast) else resolve_recipe(cast).input)


def matrix_of(tensor: Tensor) -> Tensor | Quantized:
    """Either kind of tensor as the source of a cast."""
    return tensor.matrix() if isinstance(tensor, Float8Tensor) else as_matrix(plain(tensor))


def plain(tensor: Tensor, stores: bool = False) -> Tensor:
    """The values of a local tensor, with no subclass around them. For use outside autograd."""
    if type(tensor) is Tensor:
        return tensor
    if not isinstance(tensor, Float8Tensor):
        return local_shard(waited(tensor))
    tensor.check_guard(stores)
    return _values(tensor)


class _ToFloat8(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, cast: Cast) -> Tensor:
        matrix = quantize(matrix_of(tensor), Target(cast.dtype, cast.tile))
        return Float8Tensor.from_matrix(matrix, tensor.shape, tensor.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad, None


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Float8Tensor) -> Tensor:
        return _values(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad


@graph_node
def _to_float8(tensor: Tensor, cast: Cast) -> Float8Tensor:
    return map_local(tensor, lambda local: _ToFloat8.apply(local, cast))  # type: ignore[return-value]


@graph_node
def _dequantize(tensor: Float8Tensor) -> Tensor:
    return _Dequantize.apply(tensor)


def _unpickle(
    data: Tensor,
    fp8_dtype: torch.dtype,
    scale: Tensor,
    tile: Tile,
    dtype: torch.dtype,
    requires_grad: bool,
    is_parameter: bool,
) -> Tensor:
    tensor = Float8Tensor(data.view(fp8_dtype), scale, tile, dtype)
    return nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


def _values(tensor: Float8Tensor) -> Tensor:
    return with_shape(dequantize(tensor.matrix(), tensor.dtype).contiguous(), tensor.shape)


def _product(func: Any, *operands: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    *addend, a, b = operands
    if not (isinstance(a, Float8Tensor) and isinstance(b, Float8Tensor)):
        return NotImplemented
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0] or a.dtype != b.dtype:
        raise RuntimeError(f"{func} cannot multiply {a} by {b}")
    a.check_guard()
    b.check_guard()
    if addend and addend[0].shape == b.shape[1:] and beta == alpha == 1:
        return matmul_any_tiles(a.matrix(), b.matrix().t(), a.dtype, plain(addend[0]))
    product = matmul_any_tiles(a.matrix(), b.matrix().t(), a.dtype)
    if alpha != 1:
        product = product * alpha
    return product.add(plain(addend[0]).expand_as(product), alpha=beta) if addend and beta != 0 else product


def _view(func: Any, tensor: Float8Tensor, *args: Any, **kwargs: Any) -> Any:
    viewed = func(tensor.fp8, *args, **kwargs)
    scale, tile = tensor.scale, tensor.scale_tile
    if func in (aten.t.default, aten.transpose.int, aten.permute.default) and tensor.dim() == 2:
        swaps = func is aten.t.default or (args[0][0] % 2 if len(args) == 1 else (args[0] - args[1]) % 2)
        return tensor.alike(viewed, *(tensor.matrix().t()[1:] if swaps else (scale, tile)))
    same_size = isinstance(viewed, Tensor) and viewed.numel() == tensor.numel()
    if func in _ORDER_KEEPING_VIEWS and same_size and viewed.shape[-1:] == tensor.shape[-1:]:
        same_matrix = tensor.alike(viewed, scale, tile)
        same_matrix.origin = tensor.origin
        return same_matrix
    if tile == WHOLE:
        return tree_map_only(Tensor, lambda fp8: tensor.alike(fp8, scale, tile), viewed)

    # This view cuts across tiles, so each element takes its own scale along.
    scale = refine_scale(scale, tile, (math.prod(tensor.shape[:-1]), *tensor.shape[-1:]), (1, 1))
    scales = func(scale.contiguous().view(tensor.shape), *args, **kwargs)
    pairs = zip(tree_leaves(viewed), tree_leaves(scales), strict=True)
    views = [tensor.alike(fp8, as_matrix(each), (1, 1)) for fp8, each in pairs]
    return views[0] if isinstance(viewed, Tensor) else views


def _as_strided(func: Any, tensor: Float8Tensor, size: Any, stride: Any, offset: int | None = None) -> Tensor:
    same_offset = offset is None or offset == tensor.storage_offset()
    if tensor.scale_tile != WHOLE and not (
        tensor.shape == tuple(size) and tensor.stride() == tuple(stride) and same_offset
    ):
        raise NotImplementedError(f"{func} cannot re-stride a tiled Float8Tensor; call .dequantize() first")
    return tensor.alike(func(tensor.fp8, size, stride, offset), tensor.scale, tensor.scale_tile)


def _reinterpret(func: Any, *args: Any) -> Tensor:
    raise NotImplementedError(f"{func} has no meaning for a Float8Tensor; its bytes are in .fp8")


def _clone(func: Any, tensor: Float8Tensor, **kwargs: Any) -> Tensor:
    if tensor.guard and tensor.guard.is_lifted:
        tensor.check_guard()
    return tensor.alike(func(tensor.fp8, **kwargs), tensor.scale.clone(), tensor.scale_tile)


def _convert(func: Any, tensor: Float8Tensor, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
    dtype = dtype or tensor.dtype
    if not dtype.is_floating_point or dtype.itemsize < 2:
        return NotImplemented
    fp8 = func(tensor.fp8, **kwargs)
    return tensor.alike(fp8, tensor.scale.to(fp8.device, copy=True), tensor.scale_tile, dtype)


def _new_like(func: Any, tensor: Float8Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Never reads the bytes, which FSDP may have freed."""
    return func(tensor.fp8, *args, **(kwargs | {"dtype": kwargs.get("dtype") or tensor.dtype}))


_AVERAGING = {aten.add, aten.sub, aten.mul, aten.div, aten.lerp}

_ORDER_KEEPING_VIEWS = {
    aten.alias.default,
    aten.detach.default,
    aten.expand.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
    aten.view.default,
    UNSAFE_VIEW,
}

_HANDLERS: dict[Any, Any] = {
    aten.mm.default: _product,
    aten.addmm.default: _product,
    aten.as_strided.default: _as_strided,
    aten.view.dtype: _reinterpret,
    aten.clone.default: _clone,
    TO_COPY: _convert,
    aten.t.default: _view,
    **dict.fromkeys(_ORDER_KEEPING_VIEWS, _view),
    **{getattr(aten, f"new_{kind}").default: _new_like for kind in ("empty", "zeros", "ones", "full")},
    **{
        getattr(aten, f"{kind}_like").default: _new_like
        for kind in ("empty", "zeros", "ones", "full", "rand", "randn")
    },
}
