"""Where a long job puts its model: checked before the work starts, and written only when it is done."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import RevisionNotFoundError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .card import CARD_NAME, is_users_card, render_card
from .folder import UNFINISHED, recover, replacing
from .upload import upload


@dataclass
class Output:
    """A folder and, with `push_to_hub`, a repository. `hub_model_id` defaults to the folder's name."""

    folder: Path
    push_to_hub: bool = False
    hub_model_id: str | None = None
    hub_private_repo: bool | None = None
    hub_revision: str | None = None
    hub_token: str | None = field(default=None, repr=False)

    def contents(self) -> set[str]:
        """What the folder holds, apart from what a killed save left."""
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        return {name for name in names if not name.startswith(UNFINISHED)}

    def check_folder(self, inputs: Iterable[object], may_hold_files: bool = False) -> None:
        """`inputs` are what the job reads. Those that are folders stay untouched."""
        folder = self.folder.resolve()
        recover(folder)
        self.check_no_model()
        if self.contents() and not may_hold_files:
            raise ValueError(f"{self.folder} exists and is not empty. Choose a new folder.")
        for name in inputs:
            if isinstance(name, str | os.PathLike) and os.path.isdir(os.path.expanduser(name)):
                path = Path(name).expanduser().resolve()
                if folder.is_relative_to(path) or path.is_relative_to(folder):
                    raise ValueError(
                        f"{self.folder} overlaps {name}, which this job reads. Choose a folder outside it."
                    )
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise ValueError(
                f"Cannot write to {self.folder}: {nearest} is {'read-only' if nearest.is_dir() else 'a file'}."
            )
        if not self.push_to_hub and (self.hub_model_id or self.hub_revision or self.hub_private_repo or self.hub_token):
            raise ValueError("The --hub options take effect only with --push-to-hub.")

    def check_repository(self) -> None:
        """Creates it, and checks that the token may write to it."""
        if not self.push_to_hub:
            return
        api, name = HfApi(token=self.hub_token), self.hub_model_id or self.folder.resolve().name
        with _explained(f"Cannot push to {name}. Check the name, and give `hf auth login` a token that may write."):
            self.hub_model_id = api.create_repo(name, private=self.hub_private_repo, exist_ok=True).repo_id
            api.auth_check(self.hub_model_id, write=True)  # create_repo passes over one that exists
            files = []
            with suppress(RevisionNotFoundError):
                files = api.model_info(self.hub_model_id, revision=self.hub_revision).siblings or []
        if any(file.rfilename == "config.json" for file in files):
            raise ValueError(
                f"{self.hub_model_id} already holds a model. Choose another name, or a new branch with --hub-revision."
            )

    def save(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, **options: Any) -> str | None:
        """config.json arrives last, after the tokenizer too. Returns the address of the Hub's commit, if any."""

        def card(repo_id: str | None) -> bytes:
            return render_card(model, repo_id, has_tokenizer=tokenizer is not None).encode()

        with replacing(self.folder) as new:
            if tokenizer is not None:
                tokenizer.save_pretrained(new)
            model.save_pretrained(new, **options)
            own = self.folder / CARD_NAME
            if (edited := is_users_card(own)) or (new / CARD_NAME).exists():  # a user's own mechanism has no card
                (new / CARD_NAME).write_bytes(own.read_bytes() if edited else card(None))
            files = [self.folder / file.name for file in new.iterdir() if file.is_file() and file.name != CARD_NAME]
            self.check_no_model()  # another job may have finished here meanwhile
        if not self.push_to_hub:
            return None
        with _explained(f"The model is saved in {self.folder}, but the push failed. Send it with `hf upload`."):
            return upload(
                files,
                lambda repo_id: own.read_bytes() if edited else card(repo_id) if own.exists() else None,
                self.hub_model_id or self.folder.resolve().name,
                token=self.hub_token,
                revision=self.hub_revision,
                private=self.hub_private_repo,
            ).commit_url

    def check_no_model(self) -> None:
        if any((self.folder / name).exists() for name in ("config.json", "adapter_config.json")):
            raise ValueError(f"{self.folder} already holds a model. Choose a new folder.")


@contextmanager
def _explained(advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub's client lets its HTTP library's errors through, and that library varies
        raise OSError(f"{advice} ({error})") from error
