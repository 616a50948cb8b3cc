"""What every mechanism's cache has in common, on our backbone and on stock models."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor
from transformers import Cache, PreTrainedConfig, PreTrainedModel

from ..compat import CHECKPOINTING
from ..configuration.base import FewKeysConfig, is_count
from ..configuration.stock import is_stock, mechanism_config
from ..ops.layout import Layout
from ..ops.modes import is_transformed
from ..utils.devices import layer_devices
from .file import read_cache_file, write_cache_file
from .fingerprint import Fingerprint, check_same_settings, fingerprint, format_1_fingerprint, is_small
from .layer import CacheLayer
from .metadata import SequenceMetadata
from .prefill import Prefill
from .recurrent import RecurrentLayer, recurrent_layers
from .storage import Bounds, select_rows

_BACKBONE_FIELDS = (
    *("mechanism", "vocab_size", "hidden_size", "num_hidden_layers", "num_key_value_heads", "head_dim"),
    *("layer_types", "sliding_window"),
    "cache_dtype",
)
_MOST_SNAPSHOTS = 4
_LONG_PROMPT = 1024  # tokens, beside which reading every weight once more is not noticed

Snapshot = list[dict[str, Tensor]]  # for each layer, what later tokens overwrite


class StockForward(Protocol):
    """The forward of a stock model that is running, which answers transformers' calls to the cache."""

    n_past: int | Tensor

    def update(self, k: Tensor, v: Tensor, layer_idx: int) -> tuple[Tensor, Tensor]: ...


def _signature(config: FewKeysConfig) -> dict[str, Any]:
    values = {name: getattr(config, name) for name in _BACKBONE_FIELDS + config.cache_fields}
    return {name: list(value) if isinstance(value, list | tuple) else value for name, value in values.items()}


class FewKeysCache(Cache):
    """A model's cache. It grows as needed, or with `max_cache_len` is fixed, so that decoding can be compiled."""

    config_class: ClassVar[type[FewKeysConfig]]
    layer_class: ClassVar[type[CacheLayer]] = CacheLayer

    def __init__(self, config: PreTrainedConfig, max_cache_len: int | None = None) -> None:
        self.mechanism = self.config_class.mechanism
        if not isinstance(config, PreTrainedConfig) or getattr(config, "mechanism", self.mechanism) != self.mechanism:
            raise ValueError(
                f"{type(self).__name__} needs the config of a {self.mechanism} model, not a {type(config).__name__}."
            )
        if max_cache_len is not None and not is_count(max_cache_len, 1):
            raise ValueError(f"max_cache_len must be None or an integer of at least 1, but is {max_cache_len!r}.")
        self.max_cache_length = max_cache_len
        settings = mechanism_config(self.config_class, config)
        self.recurrent_layers = recurrent_layers(config) if is_stock(config) else {}
        self.is_recording = self.is_drafting = self.mid_forward = False
        self.is_temporary = False  # it lives for one call of generate, so no other model or prompt can meet it
        self.is_implicit = False  # until it is filled: the model made it by default, so it will most likely be dropped
        self.fingerprint: Fingerprint | None = None  # of the model when it filled the cache
        self.snapshots: dict[int, Snapshot] = {}  # by column, where windows or recurrent layers can go back to
        self.stock_forward: StockForward | None = None
        self.prefill = Prefill()
        super().__init__(layers=[])
        self._build(settings)

    def _build(self, config: FewKeysConfig) -> None:
        capacity = self.max_cache_length and -(-self.max_cache_length // config.alignment) * config.alignment
        self.config, self.signature = config, _signature(config)
        self.metadata = SequenceMetadata(config.alignment, capacity)
        classes = [CacheLayer if config.is_dense(n) else self.layer_class for n in range(config.num_hidden_layers)]
        self.attention_layers: list[Any] = [cls(config, n, capacity) for n, cls in enumerate(classes)]
        self.layers = [self.recurrent_layers.get(n, layer) for n, layer in enumerate(self.attention_layers)]
        self._set_recording(self.is_recording)

    # What a model calls.

    @classmethod
    def for_forward(cls, model: PreTrainedModel, given: Any, use_cache: bool | None) -> Any:
        """The cache that was given, or a new one where transformers would make one, except in training."""
        checkpointing = model.training and torch.is_grad_enabled() and getattr(model, f"is_{CHECKPOINTING}")
        if given is None:
            if use_cache is None:
                use_cache = not model.training and getattr(model.config.get_text_config(), "use_cache", False)
            if checkpointing or not use_cache:
                return None
            cache = cls(model.config)
            cache.is_implicit = True
            return cache
        # By name: a checkpoint's copy of this code and the installed package may meet in one process.
        if getattr(given, "mechanism", None) != (mechanism := cls.config_class.mechanism):
            raise ValueError(
                f"A {mechanism} model cannot use a {type(given).__name__}. "
                f"Pass {cls.__name__}(model.config), or no cache."
            )
        if checkpointing:
            raise ValueError("Gradient checkpointing would write to the cache twice. Pass no cache, or turn it off.")
        return given

    def check_model(self, model: PreTrainedModel, n_tokens: float = math.inf) -> None:
        """Raises unless this model, without its head, is the one that filled the cache. An empty cache adopts it.

        `n_tokens` is what the forward reads, in all rows.
        """
        self._check_whole()
        config = mechanism_config(self.config_class, model.config)
        is_empty = self.batch_size == -1
        if is_empty and self.signature != _signature(config):
            self._build(config)  # the settings have changed since the cache was built
        check_same_settings(self.signature, _signature(config))
        self.config = config
        # generate checks before the first draft, and torch.func puts tensors without storage in the weights' place.
        if self.is_drafting or is_transformed():
            return
        if is_empty and not self.is_temporary:
            quick = self.is_implicit and n_tokens < _LONG_PROMPT and not is_small(model)
            self.fingerprint, self.is_implicit = fingerprint(model, config, quick), False
        elif self.fingerprint is not None:
            self.fingerprint.check_same(fingerprint(model, config, quick=n_tokens == self.batch_size))  # a decode step

    def check_batch(self, batch_size: int) -> None:
        self._check_whole()
        if self.batch_size not in (-1, batch_size):
            raise ValueError(
                f"The cache holds {self.batch_size} rows, but the input has {batch_size}. "
                "Use batch_repeat_interleave or batch_select_indices, or a new cache."
            )

    def is_next_step(self, length: int, is_from_generate: bool) -> bool:
        """Whether a forward is known, without asking the device, to add one live token to each open document."""
        return is_from_generate and length == 1 and self.prefill.is_stepping

    def begin(
        self, mask: Tensor, ids: Tensor, positions: Tensor | None, starts: Tensor | None, is_next: bool = False
    ) -> Layout:
        """Records a forward's tokens, and returns their layout. `end` follows the last layer."""
        self.check_batch(len(mask))
        layout = self.metadata.advance(mask, ids, positions, starts, is_next)
        self.mid_forward = True
        if ids.shape[1] > 1:  # a document may have begun
            self.prefill.forget_rows()
        return layout

    def end(self) -> None:
        self.mid_forward = False

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._running().update(keys, values, layer_idx)

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        """transformers hands this to the mask function unread. No other channel reaches every family's layers."""
        return self._running()

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        n_past = self._running().n_past
        return n_past + query_length if isinstance(n_past, int) else self.get_max_length(), 0

    def _running(self) -> StockForward:
        if self.stock_forward is None:
            raise ValueError(
                f'{type(self).__name__} serves only models that attend by "{self.mechanism}". Call '
                f'model.set_attn_implementation("{self.mechanism}"), or give the model one of transformers\' caches.'
            )
        return self.stock_forward

    # Sizes.

    @property
    def batch_size(self) -> int:
        """-1 while the cache is empty."""
        if not self.metadata.is_empty:
            return len(self.metadata.n_columns.tensor)
        for layer in self.attention_layers:  # an attention module on its own writes only its layer
            if tensors := layer.tensors:
                return min([tensor.shape[0] for tensor in tensors.values()])
        return -1

    @property
    def is_initialized(self) -> bool:
        return self.batch_size != -1

    @property
    def is_compileable(self) -> bool:
        return self.metadata.capacity is not None

    @property
    def is_linear(self) -> list[bool]:
        return [False] * len(self.layers)  # or generate would take a model whose every layer is hybrid for a Mamba

    @property
    def nbytes(self) -> int:
        """The bytes that the layers have in use, without spare capacity or snapshots."""
        slots = (self.metadata.bounds or Bounds(torch.zeros(1), torch.zeros(1))).stop
        recurrent = sum(x.nbytes for layer in self.recurrent_layers.values() for x in layer.tensors.values())
        return recurrent + sum(layer.nbytes(slots) for layer in self.attention_layers)

    @property
    def prompt_keys_read(self) -> float | None:
        """The keys that a prompt token read in an average sparse layer, under `strict_budget=False`; else None."""
        return self.prefill.keys_per_query

    def expect(self, n_slots: int) -> None:
        """Makes room for a whole prompt when its first chunk arrives, so that the later ones copy nothing."""
        for layer in self.attention_layers:
            layer.expect(n_slots)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """Columns seen. Inside a stock model's forward, those before it, which a static step has only as a tensor."""
        return self.metadata.seen if self.stock_forward is None else self.stock_forward.n_past

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return self.metadata.capacity or -1

    max_cache_len = property(get_max_length)  # PEFT reads it

    # Going back.

    @property
    def is_croppable(self) -> bool:
        """Where this holds, generate may run a step ahead and undo it, for which it turns recording on for good."""
        if self.recurrent_layers and not self.is_drafting:
            return False
        return self.is_recording or not any(layer.forgets for layer in self.attention_layers)

    def activate_past_recording(self, **options: Any) -> None:
        """From now on windows keep what leaves them, so that any later token can be cropped."""
        if self.is_drafting:  # transformers crops recurrent layers by the draft, and by no more
            for layer in self.recurrent_layers.values():
                layer.activate_past_recording(**options)
        elif self.recurrent_layers:
            self.take_snapshot()
        self._set_recording(True)

    def deactivate_past_recording(self) -> None:
        """Shrinks every window back to its size."""
        self._set_recording(False)

    @contextmanager
    def drafting(self) -> Iterator[None]:
        """For assisted decoding, which turns recording on. Afterwards it is as the user had it."""
        was_recording, self.is_drafting = self.is_recording, True
        try:
            yield
        finally:
            self.is_drafting = False
            for layer in self.recurrent_layers.values():
                layer.stop_drafting()
            self._set_recording(was_recording)

    def _set_recording(self, recording: bool) -> None:
        self.is_recording = recording
        now = None if self.mid_forward else self.metadata.bounds
        with self._in_place():
            for layer in self.attention_layers:
                if layer.window is not None:
                    layer.window.set_recording(recording, _on_device(now, layer))

    @property
    def needs_snapshots(self) -> bool:
        """Whether a crop alone could not return to the present after further tokens."""
        has_windows = any(layer.window is not None for layer in self.attention_layers)
        return not self.is_temporary and (bool(self.recurrent_layers) or (has_windows and not self.is_recording))

    def take_snapshot(self) -> None:
        """Lets `crop` return to this column. The earliest snapshot and the newest ones are kept."""
        if self.metadata.seen and self.needs_snapshots:
            self.snapshots[self.metadata.seen] = [layer.snapshot() for layer in self._all_layers()]
            if len(self.snapshots) > _MOST_SNAPSHOTS:
                del self.snapshots[sorted(self.snapshots)[1]]

    def nearest_crop(self, columns: int) -> int:
        """The most columns, up to these, that a crop can leave."""
        if columns in (0, self.metadata.seen) or self._remembers(columns):
            return columns
        return max((column for column in self.snapshots if column <= columns), default=0)

    def crop(self, tokens_to_remove: int) -> None:
        """crop(-n) drops the newest n tokens."""
        change = int(tokens_to_remove)
        if change > 0:
            raise ValueError(f"crop takes minus the number of tokens to drop, such as -{change}, but got {change}.")
        if (now := self.metadata.bounds) is None:
            return
        if change == 0:
            return self._crop_drafts(0)
        self._check_whole()
        if (columns := self.metadata.seen + change) <= 0:
            return self.reset()
        if not (remembers := self._remembers(columns)) and columns not in self.snapshots:
            raise ValueError(
                "This crop needs a state that a recurrent layer has overwritten. Call cache.activate_past_recording() "
                "at the point to which you want to return."
                if self.recurrent_layers
                else "This crop needs keys that a window has forgotten. Call cache.activate_past_recording() before "
                "adding the tokens that you may want to drop."
            )
        then = self.metadata.bounds_after(columns)
        self.prefill.forget_rows()
        with self._in_place():
            for layer in self.attention_layers:
                if layer.tensors:
                    layer.crop(_on_device(now, layer), _on_device(then, layer))
            self.metadata.crop(columns)
            if remembers:
                self._crop_drafts(change)
            else:
                for either, snapshot in zip(self._all_layers(), self.snapshots[columns], strict=True):
                    either.return_to(snapshot)
                self._set_recording(self.is_recording)
        self.snapshots = {column: snapshot for column, snapshot in self.snapshots.items() if column <= columns}

    def _remembers(self, columns: int) -> bool:
        """Whether the layers themselves still hold what the token after these columns needs."""
        now, then = self.metadata.bounds, self.metadata.bounds_after(columns)
        return (not self.recurrent_layers or self.is_drafting) and all(
            layer.window.can_crop(_on_device(now, layer), _on_device(then, layer))
            for layer in self.attention_layers
            if layer.window is not None
        )

    def _crop_drafts(self, change: int) -> None:
        for layer in self.recurrent_layers.values():
            if layer.record_past and layer.tensors:
                layer.crop(change)

    def reset(self) -> None:
        for store in self._stores():
            store.clear()
        self.snapshots, self.mid_forward, self.prefill = {}, False, Prefill()

    # Rows.

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(max(self.batch_size, 0)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        batch_size = self.batch_size
        if batch_size == -1:
            return
        rows = torch.as_tensor(indices)
        with self._in_place():
            for store in self._stores():
                store.select_rows(rows, batch_size)
            for tensors in (layer for snapshot in self.snapshots.values() for layer in snapshot):
                tensors.update({name: select_rows(x, rows, batch_size) for name, x in tensors.items()})

    # Files. A tensor is named "store.part", or in a snapshot "store.part.column".

    @torch.no_grad()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes what is in use to one safetensors file, with the fingerprint of the model that filled the cache."""
        self._check_whole()
        if self.fingerprint is None or (bounds := self.metadata.bounds) is None:
            raise ValueError("This cache is empty. Save it after a model has read into it.")
        tensors: dict[str, Tensor] = {}
        for n, store in enumerate(self._stores()):
            tensors |= {f"{n}.{name}": x for name, x in store.in_use(bounds.stop).items()}
        for column, snapshot in self.snapshots.items():
            for n, parts in enumerate(snapshot, 1):
                tensors |= {f"{n}.{name}.{column}": x.cpu().contiguous() for name, x in parts.items()}
        write_cache_file(Path(path), tensors, {"model": self.fingerprint._asdict(), "is_recording": self.is_recording})

    @classmethod
    @torch.no_grad()
    def load(cls, path: str | os.PathLike[str], model: PreTrainedModel, max_cache_len: int | None = None) -> Self:
        """Opens a saved cache on the model's devices, if this model wrote it. `max_cache_len` makes it static."""
        if not isinstance(model, torch.nn.Module):
            raise ValueError(f"load takes the model, to compare its weights, not a {type(model).__name__}.")
        base = next(module for module in model.modules() if isinstance(module, PreTrainedModel)).base_model
        cache = cls(base.config, max_cache_len)
        tensors, header, version = read_cache_file(Path(path))
        saved, current = Fingerprint(**header["model"]), fingerprint(base, cache.config)
        for name in ("cache_dtype", "layer_types", "fewkeys.layer_types"):  # older files predate them
            saved.settings.setdefault(name, None)
        if version == 1:
            precision = header["precision"].split()  # "torch.float32", perhaps with "under torch.bfloat16 autocast"
            saved.settings["autocast"] = len(precision) > 1 and precision[2]
        autocast = {"autocast": saved.settings["autocast"]}  # compared in the forward, since loading needs none
        comparable = format_1_fingerprint(base, cache.config) if version == 1 else current
        saved.check_same(comparable._replace(settings=comparable.settings | autocast))
        cache.fingerprint = current._replace(settings=current.settings | autocast)

        first, *by_layer = layer_devices(base, len(cache.layers))
        devices = [first, *by_layer, *(by_layer[n] for n in cache.recurrent_layers)]
        found: dict[int, Snapshot] = defaultdict(lambda: [{} for _ in devices])
        for key, tensor in tensors.items():
            n, name, *column = key.split(".")
            found[int(*column)][int(n)][name] = tensor.to(devices[int(n)])
        for store, parts in zip(cache._stores(), found.pop(0), strict=True):
            store.restore(parts)
        cache.snapshots = {column: snapshot[1:] for column, snapshot in found.items()}
        cache._set_recording(header["is_recording"])  # a static cache has its rings before the first compiled step
        return cache

    def offload(self, *_: Any, **__: Any) -> None:
        raise ValueError(f"{type(self).__name__} cannot be offloaded. Leave cache_implementation unset.")

    prefetch = offload

    def _check_whole(self) -> None:
        if self.mid_forward:
            raise ValueError("An earlier forward was interrupted while it wrote to this cache. Call cache.reset().")

    def _in_place(self) -> torch.set_grad_enabled:
        """Turns autograd off unless it follows the cache, since under it every write moves a tensor."""
        tracked = (tensor.requires_grad for store in self._stores() for tensor in store.tensors.values())
        return torch.set_grad_enabled(torch.is_grad_enabled() and any(tracked))

    def _all_layers(self) -> list[CacheLayer | RecurrentLayer]:
        return [*self.attention_layers, *self.recurrent_layers.values()]

    def _stores(self) -> list[SequenceMetadata | CacheLayer | RecurrentLayer]:
        return [self.metadata, *self._all_layers()]


def _on_device(bounds: Any, layer: CacheLayer) -> Any:
    device = layer.device
    return bounds if bounds is None or device is None else Bounds(bounds.start.to(device), bounds.stop.to(device))
