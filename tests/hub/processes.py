"""Other Python processes. They stay alive between tests, since importing torch takes seconds."""

import json
import os
import subprocess
import sysconfig
import textwrap
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

_LOOP = """
import json, sys, traceback
replies, sys.stdout = sys.stdout, sys.stderr
names = {}
for request in sys.stdin:
    code, values = json.loads(request)
    names.update(values, result=None)
    try:
        exec(code, names)
        reply = json.dumps([None, names["result"]])
    except Exception:
        reply = json.dumps([traceback.format_exc(), None])
    print(reply, file=replies, flush=True)
"""
_PRELUDE = """
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

torch.set_num_threads(1)
torch.use_deterministic_algorithms(True)  # fills uninitialised memory with NaN

def load(source, **options):
    return AutoModelForCausalLM.from_pretrained(source, trust_remote_code=True, **options)

def state_of(model, tokens):
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    tensors["logits"] = model(torch.tensor(tokens)).logits
    return {name: tensor.tolist() for name, tensor in tensors.items()}
"""


class Process:
    def __init__(self, python, home, hub, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "PYTEST"))}
        ours = dict(HF_HOME=str(home), HF_ENDPOINT=hub.url, HF_TOKEN="unused", NO_PROXY="127.0.0.1")
        ours |= dict(HF_HUB_DISABLE_XET="1", HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_DISABLE_TELEMETRY="1")
        self.process = subprocess.Popen(
            [*python, "-c", _LOOP],
            cwd=home,
            env=inherited | ours | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.run(_PRELUDE)

    def run(self, code, **values):
        """Runs the code with these variables set, and returns what it assigns to `result`."""
        print(json.dumps([textwrap.dedent(code), values], default=str), file=self.process.stdin, flush=True)
        error, result = json.loads(self.process.stdout.readline())
        if error:
            pytest.fail(error, pytrace=False)
        return result

    def state_of(self, source, tokens):
        """Loads a checkpoint, which stays there as `model`."""
        return self.run("model = load(source); result = state_of(model, tokens)", source=source, tokens=tokens.tolist())

    def close(self):
        self.process.communicate()


def environment(folder, requirements):
    """The Python of a new virtual environment, with links to these packages and their dependencies, but no Triton."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    waiting, seen = [Requirement(text) for text in requirements], set()
    while waiting:
        wanted = waiting.pop()
        if wanted.name == "triton" or (key := (wanted.name, *sorted(wanted.extras))) in seen:
            continue
        seen.add(key)
        package = metadata.distribution(wanted.name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).is_symlink():
                (site / top).symlink_to(package.locate_file(top))
        for needed in map(Requirement, package.requires or ()):
            if not needed.marker or any(needed.marker.evaluate({"extra": x}) for x in ("", *wanted.extras)):
                waiting.append(needed)
    return folder / "bin" / "python"
