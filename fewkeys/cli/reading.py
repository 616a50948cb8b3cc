"""A model's reading of the documents: the cache that every question starts from, and its file."""

import json
import os
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.generation.streamers import BaseStreamer

from ..cache.base import FewKeysCache
from ..cache.file import is_cache_file, read_cache_header
from ..compat import CACHE_NAME
from ..configuration.stock import rope_limit
from ..evaluation.models import prompt_keys_read
from ..evaluation.timing import Timing, timed_generate
from ..modeling.mechanisms import mechanism_of, model_class_of, settings_of
from ..utils.disk import explain_full_disk
from .chat import shared_length
from .display import describe
from .interrupts import quick_exit
from .messages import note

# Whatever the checkpoint's generation config says.
ONE_SEQUENCE = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True, "cache_implementation": None}


def check_cache_file(path: Path) -> None:
    """Raises now for what saving would refuse only after the reading."""
    if not path.exists():
        _check_writable(path)
    elif not is_cache_file(path):
        raise ValueError(f"{path} exists and is not a saved cache, or not a whole one. Give --cache another name.")


def _check_writable(path: Path) -> None:
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise ValueError(f"Cannot write {path}: {folder} is no folder that you may write to. Choose another --cache.")


class Reading:
    """`tokens` are those that all prompts begin with. The file holds only them, and so no question or answer."""

    def __init__(self, model: PreTrainedModel, tokens: list[int], path: Path | None, dense_prompt: bool) -> None:
        if not getattr(model, "_takes_our_cache", True):
            raise ValueError("This family keeps a cache of its own, which can't be reused. Use `fewkeys generate`.")
        self.model, self.tokens, self.path = model, tokens, path
        self.options = ONE_SEQUENCE | ({"dense_prompt": True} if dense_prompt else {})
        # The library takes a cache that was read under other values of these, but then --set would change nothing.
        rule = {name: getattr(settings_of(model.config), name, None) for name in ("strict_budget", "prefill_threshold")}
        self.rule = json.loads(json.dumps(rule | {"dense_prompt": dense_prompt}))
        self.cache: FewKeysCache = model_class_of(str(mechanism_of(model.config))).cache_class(model.config)
        self.seconds, self.n_reused, self.is_unsaved = 0.0, 0, False

    def read(self) -> None:
        """Takes what the file has, and reads the rest."""
        start = perf_counter()
        if self.path and self.path.exists():
            try:
                self.cache = self._load(self.path)
            except ValueError as error:
                cause = str(error).partition(". Read the prompt")[0].partition(". Upgrade")[0]
                note(f"{self.path} is of no use here, and will be replaced. {cause}.")
        n_tokens, n_cached, n_shared = len(self.tokens), self.cache.get_seq_length(), self._n_shared()
        if n_shared == n_tokens == n_cached:
            self.n_reused, self.seconds = n_tokens, perf_counter() - start
            note(f"Took all {n_tokens:,} tokens from {self.path} in {self.seconds:.1f} s.")
            return
        if self.path:
            _check_writable(self.path)
        self.rewind()
        n_kept = self.n_reused = self.cache.get_seq_length()
        if n_cached:
            note(f"The prompt differs from {self.path} after {n_shared:,} tokens. Keeping {n_kept:,} of them.")
        if n_kept < n_tokens:
            note(f"Reading {n_tokens - n_kept:,} tokens with {describe(self.model)}.")
            with quick_exit():
                self.seconds = self.generate(self.tokens, max_new_tokens=1, do_sample=False).prefill_seconds
            note(f"Read them in {self.seconds:.1f} s." + ("" if n_kept else self._share_of_keys()))
        self.is_unsaved = True

    def generate(self, prompt: list[int], display: BaseStreamer | None = None, **options: Any) -> Timing:
        options |= self.options | {CACHE_NAME: self.cache}
        timing, _ = timed_generate(self.model, torch.tensor([prompt]), display, **options)
        return timing._replace(cache_bytes=self.cache.nbytes)

    def rewind(self) -> None:
        """Drops all but the documents, or goes further back if a window or a recurrent layer needs that."""
        n_cached, n_kept = self.cache.get_seq_length(), self.cache.nearest_crop(self._n_shared())
        if n_kept <= rope_limit(self.model.config) < n_cached:  # the keys were rotated for a longer text
            n_kept = 0
        self.cache.crop(n_kept - n_cached)

    def save(self) -> None:
        if not (self.path and self.is_unsaved):
            return
        self.rewind()
        if self.cache.get_seq_length() < len(self.tokens):
            note(f"This model had to read the documents again with the question, so {self.path} was not written.")
            return
        note(f"Saving the reading to {self.path} (about {self.cache.nbytes / 1e6:,.0f} MB).")
        assert self.cache.fingerprint is not None
        self.cache.fingerprint.settings["reading"] = self.rule  # it is saved, and the library passes over it
        with explain_full_disk(self.path, "or choose another --cache"):
            self.cache.save(self.path.resolve())
        self.is_unsaved = False

    def _load(self, path: Path) -> FewKeysCache:
        cache = type(self.cache).load(path, self.model)
        saved = read_cache_header(path)["model"]["settings"]
        for name, value in saved.get("reading", {}).items():
            if value != self.rule.get(name):
                raise ValueError(f"It was read with {name}={value}")
        if cache.batch_size != 1 or saved["autocast"]:
            raise ValueError("It holds a batch, or was read under autocast")
        return cache

    def _n_shared(self) -> int:
        if not self.cache.get_seq_length():
            return 0
        return shared_length(self.cache.metadata.tokens.ids[0].tolist(), self.tokens)

    def _share_of_keys(self) -> str:
        n_tokens = len(self.tokens)
        share = prompt_keys_read(self.model.config, self.cache, n_tokens) / ((n_tokens + 1) / 2)
        return f" They read {share:.0%} of the keys that full attention reads."
