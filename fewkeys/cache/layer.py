"""One attention layer's share of a cache."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..configuration.base import FewKeysConfig
from ..ops.backends import load_backend, resolve_backend
from ..ops.key_codes import BLOCK, forget_after, no_codes
from ..ops.layout import Layout
from ..ops.modes import RaiseInBackward, is_transformed
from ..ops.primitives import Primitives
from ..ops.quantization import dequantize, is_quantized, quantize
from .storage import Bounds, Buffer, State, Store
from .window import Keys, Window

_NO_GRADIENT = 'No gradient passes through a cache with cache_dtype="int8". Call the model with use_cache=False.'


class CacheLayer(Store):
    """Keys and values by slot, and a window for the heads that have one."""

    # What transformers asks of a cache's layers.
    is_sliding = False
    supports_early_init = False

    attention_hook: Callable[..., Tensor] | None = None  # calibration's stand-in for a dense layer's attention
    primitives: Callable[..., Primitives] = Primitives  # a trace gives its own cache's layers some that record

    def __init__(self, config: FewKeysConfig, layer_idx: int, capacity: int | None = None, kept: bool = True) -> None:
        super().__init__(capacity, kept)
        self.key_buffer, self.value_buffer = self.add_buffer("keys"), self.add_buffer("values")
        self.code_buffer = self.add_buffer("key_codes", BLOCK)
        self.code_buffer.is_saved = False  # the next step codes the keys again
        self.quantizes = kept and config.cache_dtype == "int8"
        self.may_use_kernel = self.quantizes and config.backend in ("auto", "llvm")
        self.window: Window | None = None
        if window := config.dense_window(layer_idx):
            self.window = Window(self, window)
        elif not config.is_dense(layer_idx):
            self.configure(config, layer_idx)

    def configure(self, config: FewKeysConfig, layer_idx: int) -> None:
        """Adds what this mechanism stores besides keys and values."""

    @property
    def is_compileable(self) -> bool:
        return self.capacity is not None

    @property
    def forgets(self) -> bool:
        """Whether a step overwrites something that a crop cannot bring back."""
        return self.window is not None

    @property
    def device(self) -> torch.device | None:
        return next((tensor.device for tensor in self.tensors.values()), None)

    def update(self, k: Tensor, v: Tensor, layout: Layout, ordered: bool = False) -> Keys:
        """Stores the new keys and values (B, Hkv, T, D), in the window if there is one, and returns all to be read."""
        if self.window is None:
            return self.extend(k, v, layout)
        return self._readable(self.window.extend(*self._stored(k, v, layout), layout, ordered), k, v)

    def extend(self, k: Tensor, v: Tensor, layout: Layout, buffers: tuple[Buffer, Buffer] | None = None) -> Keys:
        """Like `update`, for heads that keep every key: in the layer's own two buffers, or in `buffers`."""
        key_buffer, value_buffer = buffers or (self.key_buffer, self.value_buffer)
        if not self.quantizes:
            return Keys(key_buffer.append(k, layout), value_buffer.append(v, layout), layout)
        keys, values = self._stored(k, v, layout)
        seen = Keys(key_buffer.append(keys, layout), value_buffer.append(values, layout), layout)
        return self._readable(seen, k, v)

    def key_codes(self, k: Tensor, wanted: bool) -> Tensor:
        """Room for a 4-bit copy of k (B, Hkv, N, D), unless that is quantised already. See ops/key_codes.py."""
        room, length = self.code_buffer.value, (self.capacity or k.shape[2]) // BLOCK
        if room is not None and (room.shape[2] > length or torch.compiler.is_compiling()):
            return room
        if not wanted or is_quantized(k) or torch.compiler.is_compiling():
            return no_codes(k)
        return self.code_buffer.reserve(no_codes(k), length)

    def skip_selection(self) -> None:
        """Takes the place of the mechanism's own updates, in a dense step on a growing cache."""

    def _stored(self, k: Tensor, v: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        if not self.quantizes:
            return k, v
        is_step = (
            self.may_use_kernel
            and k.is_cpu
            and k.shape[2] == 1
            and k.shape == v.shape
            and not torch.compiler.is_compiling()
        )
        if is_step and not is_transformed() and resolve_backend("auto", k, 0.0, layout.n_slots) == "llvm":
            return load_backend("llvm").quantize_step(k, v)  # type: ignore[misc]
        keys, values = quantize(torch.stack([k, v])).unbind()
        return keys, values

    def _readable(self, seen: Keys, k: Tensor, v: Tensor) -> Keys:
        """Under autograd, quantised keys are widened so that a backward can raise, and not miss their gradients."""
        if not (self.quantizes and (k.requires_grad or v.requires_grad)):
            return seen
        keys, values = (RaiseInBackward.apply(_NO_GRADIENT, dequantize(x, v.dtype), k, v) for x in seen[:2])
        return seen._replace(keys=keys, values=values)

    def expect(self, n_slots: int) -> None:
        for name, part in self.parts.items():
            if isinstance(part, Buffer) and name not in self._overwritten():
                part.expected = n_slots // part.unit

    def crop(self, now: Bounds, then: Bounds) -> None:
        """Goes back to `then`. Entries by slot need nothing: no span reaches them until they are written again."""
        if self.window is not None:
            self.window.crop(then)
        if self.code_buffer.value is not None:
            forget_after(self.code_buffer.writable(), then.stop)

    def snapshot(self) -> dict[str, Tensor]:
        """Copies of what later tokens overwrite."""
        copies = {name: part.value.detach() for name, part in self._overwritten().items() if part.value is not None}
        return {
            name: (x[:, :, :-1] if isinstance(self.parts[name], Buffer) else x).clone() for name, x in copies.items()
        }

    def return_to(self, snapshot: dict[str, Tensor]) -> None:
        for part in self._overwritten().values():
            part.clear()
        self.restore(snapshot)

    def nbytes(self, slots: Tensor) -> int:
        total, rings = 0, () if self.window is None else self.window.rings
        for name, tensor in self.tensors.items():
            if isinstance(part := self.parts[name], Buffer):
                total += int(self.entries_in_use(part, slots).sum()) * tensor[0, :, 0].nbytes
            else:
                total += (tensor[:, :, :-1] if part in rings else tensor).nbytes
        return total

    def _overwritten(self) -> dict[str, State]:
        by_slot = () if self.window is None else self.window.by_slot  # a ring may replace them
        return {name: part for name, part in self.parts.items() if not isinstance(part, Buffer) or part in by_slot}
