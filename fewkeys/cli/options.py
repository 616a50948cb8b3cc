"""Turns the arguments that several commands take into the library's keywords."""

import argparse
import inspect
from collections.abc import Callable
from typing import Any

from fewkeys_cli.options import FLAGS


def sampling_options(temperature: float) -> dict[str, Any]:
    return {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}


def config_fields(arguments: argparse.Namespace, function: Callable[..., Any]) -> dict[str, Any]:
    """What --set gives, to pass to `function` as further keywords."""
    fields = dict(arguments.fields)
    if taken := fields.keys() & inspect.signature(function).parameters.keys():
        raise ValueError(f"--set cannot change {min(taken)}, which is no config field. Use an option, like --dtype.")
    return fields


def hub_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """`Output`'s fields. As for Trainer, a flag may be followed by true or false."""
    value = arguments.push_to_hub or "false"
    repo = None if value.lower() in FLAGS else value
    if repo and arguments.hub_model_id not in (None, repo):
        raise ValueError(f"--push-to-hub names {repo}, and --hub-model-id {arguments.hub_model_id}. Give one.")
    return {
        "push_to_hub": FLAGS.get(value.lower(), True),
        "hub_model_id": repo or arguments.hub_model_id,
        "hub_private_repo": FLAGS.get(arguments.hub_private_repo),
        "hub_revision": arguments.hub_revision,
        "hub_token": arguments.hub_token,
    }
