"""Pushing a saved model as one commit. transformers' own upload would put a blank card in place of ours."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RemoteEntryNotFoundError, RevisionNotFoundError

from .card import CARD_NAME, is_users_card
from .folder import superseded


def upload(
    files: list[Path],
    card_for: Callable[[str], bytes | None],
    repo_id: str,
    *,
    commit_message: str | None = None,
    commit_description: str | None = None,
    token: bool | str | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    **repo_options: Any,
) -> CommitInfo:
    """`card_for` takes the repository's full id. Its card goes up unless the repository has one that a user wrote."""
    api = HfApi(token=token)
    repo_id = api.create_repo(repo_id, exist_ok=True, **repo_options).repo_id
    try:
        info = api.model_info(repo_id, revision=revision)
    except RevisionNotFoundError:
        if revision is None:
            raise
        api.create_branch(repo_id, branch=revision)
        info = api.model_info(repo_id, revision=revision)
    contents: dict[str, Path | bytes] = {file.name: file for file in files}
    if (card := card_for(repo_id)) and not has_users_card(api, repo_id, revision):
        contents[CARD_NAME] = card
    stale = superseded([file.rfilename for file in info.siblings or ()], contents)
    return api.create_commit(
        repo_id,
        [*(CommitOperationAdd(*item) for item in contents.items()), *map(CommitOperationDelete, stale)],
        commit_message=commit_message or "Upload model",
        commit_description=commit_description,
        revision=revision,
        create_pr=create_pr,
    )


def has_users_card(api: HfApi, repo_id: str, revision: str | None) -> bool:
    try:  # forced, or a failed request would fall back on an old copy from before the user's edit
        return is_users_card(Path(api.hf_hub_download(repo_id, CARD_NAME, revision=revision, force_download=True)))
    except RemoteEntryNotFoundError, RevisionNotFoundError:
        return False
