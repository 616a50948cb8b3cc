"""The benchmark's model in the peers' formats. Each is written once, and then found again."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from fewkeys.conversion.families import backbone_fields, backbone_weights, obstacle_to_backbone

FILES = {"openvino": "openvino", "llama.cpp": "model.gguf"}
ENVIRONMENT = os.environ | {"OPENVINO_TELEMETRY_OPTOUT": "1"}


def peer_model(engine: str, model: str, folder: Path, python: Path) -> Path:
    folder = folder / model.strip("./").replace("/", "--")
    script = Path(__file__).with_name("peer_formats.py")

    def export(output: Path) -> None:
        llama = _written(folder / "llama", lambda path: _save_as_llama(model, path))
        if subprocess.run([python, script, engine, llama, output], env=ENVIRONMENT).returncode:
            raise SystemExit(f"Could not write {model} for {engine}. --help lists what {python} needs.")

    return _written(folder / FILES[engine], export)


def _written(path: Path, write: Callable[[Path], None]) -> Path:
    """Nothing half-written gets the name."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as scratch:
            write(new := Path(scratch, path.name))
            new.rename(path)
    return path


def _save_as_llama(model: str, path: Path) -> None:
    """OpenVINO's export of Granite's own class answers nonsense. In float32, so that each peer rounds only once."""
    source = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    fields = {} if obstacle_to_backbone(source.config) else backbone_fields(source.config)
    extras = [fields.pop(name, None) for name in ("dense_windows", "no_rope_layers", "qk_norm", "attention_bias")]
    if not fields or any(extras) or fields["rope_parameters"]["rope_type"] != "default":
        raise SystemExit(f"The peers get a plain Llama with unscaled RoPE, and {model} cannot be written as one.")
    with torch.device("meta"):
        llama = LlamaForCausalLM(LlamaConfig(**fields))
    llama.load_state_dict(backbone_weights(source, torch.float32), assign=True)
    llama.tie_weights()
    llama.save_pretrained(path)
    AutoTokenizer.from_pretrained(model).save_pretrained(path)
