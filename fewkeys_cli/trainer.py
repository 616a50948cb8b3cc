"""The names of Trainer's arguments, for help and for spotting a mistyped one. Importing them takes seconds."""

import argparse
import re
from importlib.util import find_spec
from pathlib import Path

_USUAL = {
    "max_steps": "default: one epoch",
    "num_train_epochs": "default: 1",
    "learning_rate": "default: 0.6 / hidden_size, at most 0.003; a twentieth of that from a MODEL; LoRA: 0.0002",
    "per_device_train_batch_size": "rows; default: as many as make 4,096 tokens, and at most 8 examples",
    "gradient_accumulation_steps": "default: 1",
    "save_steps": "with any --save option, checkpoints outlast the run; default: each tenth of it",
}


def add_trainer_names(parser: argparse.ArgumentParser) -> None:
    """Reads them from transformers' source. Each takes any values, which `fewkeys.cli.train` then checks."""
    package = find_spec("transformers")
    assert package is not None and package.origin is not None
    source = Path(package.origin).with_name("training_args.py").read_text(encoding="utf-8")
    group = parser.add_argument_group("Trainer", "Every argument of transformers' TrainingArguments, such as:")
    for name, kind in dict(re.findall(r"^    ([a-z]\w*): (\w*)", source, re.MULTILINE)).items():
        flag = name.replace("_", "-")
        flags = [f"--{flag}", *[f"--no-{flag}"] * (kind == "bool"), *["--lr"] * (name == "learning_rate")]
        if flags[0] not in parser._option_string_actions:
            shown = (
                {"help": _USUAL[name], "metavar": "N"} if name in _USUAL else {"help": argparse.SUPPRESS, "nargs": "*"}
            )
            group.add_argument(*flags, action="append", **shown)  # type: ignore[arg-type]
