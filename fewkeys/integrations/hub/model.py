"""transformers' saving, pushing and loading, made to give a whole model or an error."""

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, cached_file

from ..quantization import QuantizableModel
from ..trainer import complete_pushes
from .adapter import track_model
from .card import CARD_NAME, checked_metadata, is_users_card, listed_settings, render_card
from .code import ENTRY, CheckpointCode, head_of, is_ours, model_code, write_texts
from .folder import WEIGHTS_FIELD, destination, recover, replacing
from .naming import load_unsaved, local_folder, material_settings, own_class, saved_config, tracked, unsaved_model
from .upload import upload

_PUSH_OPTIONS = ("commit_message", "commit_description", "private", "token", "revision", "create_pr")


class PortableSaving(PreTrainedModel):
    """Saves and pushes checkpoints that open wherever torch and transformers are installed."""

    @property
    def attention_settings(self) -> tuple[str, dict[str, Any]]:
        """For the card: the mechanism's name, and the settings to list."""
        raise NotImplementedError

    def _checkpoint_code(self) -> CheckpointCode | None:
        """None for a user's subclass, whose code we lack."""
        raise NotImplementedError

    def _check_weights(self, folder: Path) -> None:
        """Raises if the saved weights would not load."""

    def _code_to_save(self) -> CheckpointCode | None:
        return None if getattr(self, "_hf_peft_config_loaded", False) else self._checkpoint_code()  # an adapter

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, torch.Tensor] | None = None,
        push_to_hub: bool = False,
        **kwargs: Any,
    ) -> None:
        """Saves the weights, config, code and card. A save that fails leaves the folder's files as they were."""
        if kwargs.get("distributed_checkpoint"):
            raise ValueError("distributed_checkpoint is not supported. Pass the gathered state_dict instead.")
        folder = Path(save_directory)
        repo_id = kwargs.pop("repo_id", folder.resolve().name)
        push_options = {name: kwargs.pop(name) for name in _PUSH_OPTIONS if name in kwargs}
        if self.should_save_on_this_rank(is_main_process):
            names = self._write(folder, state_dict, kwargs)
            if code := self._code_to_save():
                complete_pushes(self, folder, code.files)
        else:
            names = []
            super().save_pretrained(folder, False, state_dict, **kwargs)  # only takes part in gathering
        if not kwargs.get("variant"):
            self._name(str(destination(folder)), destination(folder))
        if push_to_hub and names:
            self._push(folder, names, repo_id, **push_options)
        self.barrier_after_gathered_checkpoint_save(getattr(self.config, "distributed_config", None))

    def push_to_hub(
        self,
        repo_id: str,
        *,
        max_shard_size: int | str = "50GB",
        tags: str | Sequence[str] | None = None,
        **options: Any,
    ) -> Any:
        """Uploads the weights, config, code and card in one commit. Takes transformers' usual options."""
        with tempfile.TemporaryDirectory() as folder:
            self.provenance.is_saved()  # which forgets a place whose weights are out of date
            before = self.provenance.stored_name, self.provenance.saved_settings, self.provenance.files
            self.save_pretrained(folder, max_shard_size=max_shard_size)
            self.provenance.record(*before)
            if not (names := os.listdir(folder)):  # another process is the one that saves
                return None
            tags = [tags] if isinstance(tags, str) else tags or ()
            commit = self._push(Path(folder), names, repo_id, tags, **options)
        if options.get("revision") in (None, "main") and not options.get("create_pr"):  # a name opens the main branch
            self._name(commit.repo_url.repo_id, None)
        return commit

    def _name(self, name: str, files: Path | None) -> None:
        if not getattr(self, "_hf_peft_config_loaded", False):  # then only the adapter was saved
            for other in tracked():
                if files is not None and other.files == files:  # its weights are gone from there
                    other.record(other.stored_name, None, None)
            self.provenance.record(name, self.provenance.settings(), files)

    def _write(self, folder: Path, state_dict: dict[str, torch.Tensor] | None, options: dict[str, Any]) -> list[str]:
        code = self._code_to_save()
        earlier = getattr(self.config, "auto_map", None) or {}
        others = {auto_class: target for auto_class, target in earlier.items() if ENTRY not in target}
        self.config.auto_map = others | code.auto_map if code else others
        # Under DeepSpeed, Trainer saves an empty state_dict and then puts its own files there.
        has_plain_weights = state_dict != {} and getattr(self, "hf_quantizer", None) is None
        self.config.card_metadata = checked_metadata(getattr(self.config, "card_metadata", None))
        with replacing(folder) as new:
            super().save_pretrained(new, True, state_dict, **options)
            if code:
                if has_plain_weights:
                    self._check_weights(new)
                self._name_auto_class(new / CONFIG_NAME, code)
                card = {} if is_users_card(folder / CARD_NAME) else {CARD_NAME: render_card(self)}
                write_texts(new, code.files | card)
            return os.listdir(new)

    def _name_auto_class(self, file: Path, code: CheckpointCode) -> None:
        """`transformers serve` looks for the first of `architectures` in transformers, which lacks our classes."""
        if (auto_class := f"AutoModel{head_of(type(self))}") in code.auto_map:
            self.config.architectures = [auto_class, *self.config.architectures]
            settings = json.loads(file.read_bytes()) | {"architectures": self.config.architectures}
            write_texts(file.parent, {file.name: json.dumps(settings, indent=2) + "\n"})

    def _push(self, folder: Path, names: list[str], repo_id: str, tags: Sequence[str] = (), **options: Any) -> Any:
        def card_for(full_id: str) -> bytes | None:
            if is_users_card(folder / CARD_NAME):
                return (folder / CARD_NAME).read_bytes()
            return render_card(self, full_id, tags).encode() if self._code_to_save() else None

        return upload([folder / name for name in names if name != CARD_NAME], card_for, repo_id, **options)


class PortableModel(PortableSaving, QuantizableModel):
    """Our own classes, which also load whole or not at all."""

    def post_init(self) -> None:
        super().post_init()
        self.config.card_metadata = checked_metadata(self.config.card_metadata)  # Trainer writes the config as JSON
        track_model(self)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoModel") -> None:
        if not is_ours(cls):  # ours carry their code already, and transformers' export would undo it
            super().register_for_auto_class(auto_class)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        source = pretrained_model_name_or_path
        if unsaved := unsaved_model(source):
            return load_unsaved(super().from_pretrained, unsaved, source, *args, **kwargs)
        if source is not None and recover(Path(source, kwargs.get("subfolder") or "")):
            getattr(kwargs.get("config"), "__dict__", {}).pop(WEIGHTS_FIELD, None)  # an Auto class read it before
        try:
            loaded = super().from_pretrained(source, *args, **kwargs)
            if source is not None and cls.can_generate() and kwargs.get("generation_config") is None:
                _check_generation_config(source, kwargs)
        except (SafetensorError, json.JSONDecodeError) as error:
            raise OSError(
                f"A file of {source} is truncated or damaged ({error}). Copy or download it again."
            ) from error
        if source is not None:
            (loaded[0] if isinstance(loaded, tuple) else loaded)._note_loaded(kwargs)
        return loaded

    def _note_loaded(self, options: dict[str, Any]) -> None:
        name = self.provenance.stored_name  # the base's, if an adapter was loaded
        files = local_folder(name, **{x: options[x] for x in ("cache_dir", "revision", "subfolder") if options.get(x)})
        saved = saved_config(files)
        if saved.get("model_type") != self.config.model_type or options.get("variant"):
            return
        settings = material_settings(self.config_class.from_dict(saved))
        if options.get("ignore_mismatched_sizes") and settings != material_settings(self.config):
            return  # some weights may be new
        self.provenance.record(name, None if options.get("subfolder") else settings, files)

    @staticmethod
    def _finalize_model_loading(model: PreTrainedModel, load_config: Any, loading_info: Any) -> Any:
        """The one place that sees what a checkpoint lacks, before an adapter's report takes the place of this one."""
        info = PreTrainedModel._finalize_model_loading(model, load_config, loading_info)
        source = load_config.pretrained_model_name_or_path
        if load_config.hf_quantizer is not None:
            model.check_unquantized(info.unexpected_keys)
        missing = [name for name in info.missing_keys if not name.startswith("score.")]  # a classifier starts anew
        if missing and source is not None and not load_config.ignore_mismatched_sizes:
            raise OSError(
                f"{source} lacks {len(missing)} of a {type(model).__name__}'s weights, such as "
                f"{min(missing)}. If it is another kind of model, use fewkeys.convert. If you changed the "
                "config to add weights, pass ignore_mismatched_sizes=True to give them their starting values."
            )
        return info

    @property
    def attention_settings(self) -> tuple[str, dict[str, Any]]:
        return self.config.mechanism, listed_settings(self.config)

    def _checkpoint_code(self) -> CheckpointCode | None:
        return model_code(own_class(self)) if is_ours(own_class(self)) else None

    def _check_weights(self, folder: Path) -> None:
        _check_saved_weights(folder, self.provenance.empty_model())


def _check_saved_weights(folder: Path, fresh: PreTrainedModel) -> None:
    saved: dict[str, list[int]] = {}
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as weights:
            saved |= {name: weights.get_slice(name).get_shape() for name in weights.keys()}  # noqa: SIM118
    for pair in fresh.all_tied_weights_keys.items():  # one of the two is enough
        saved |= {name: saved[twin] for name, twin in (pair, pair[::-1]) if twin in saved and name not in saved}
    if lacking := [name for name, weight in fresh.state_dict().items() if saved.get(name) != list(weight.shape)]:
        raise ValueError(
            f"Nothing was saved, since it would not load: the config calls for a {lacking[0]} that is missing or has "
            "another shape. Merge any adapters or save the PeftModel itself, pass a whole state_dict or none, and "
            "keep the config in step with the weights."
        )


def _check_generation_config(source: str | os.PathLike[str], options: dict[str, Any]) -> None:
    """transformers takes a damaged one for a missing one, and carries on without its stop tokens."""
    place = {name: options[name] for name in ("cache_dir", "revision", "subfolder") if name in options}
    try:
        file = cached_file(source, GENERATION_CONFIG_NAME, local_files_only=True, **place)
    except OSError:
        return
    if file is not None:
        json.loads(Path(file).read_bytes())
