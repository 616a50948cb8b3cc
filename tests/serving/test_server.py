"""`transformers serve` on loopback, asked through the openai client. The server never imports the package."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import fewkeys
from tests.contract.cases import CASES, CLASSES
from tests.contract.harness import random_model
from tests.data.words import word_tokenizer, words
from tests.hub.models import RUNTIME
from tests.stock.families import BUDGETS, MECHANISMS, TOKENS, sparse_model, tiny_model

TOKENIZER = word_tokenizer()
TOKENIZER.chat_template = "{% for message in messages %}{{ message.content }} </s> {% endfor %}<s>"
QUESTIONS = [[{"role": "user", "content": words(row[:n].tolist())}] for row in TOKENS for n in (43, 30)]
N_NEW = 8


def save(name, folder):
    if name in CLASSES:
        model = random_model(CASES[name].but(vocab_size=97), RUNTIME)
    else:
        model = fewkeys.convert(tiny_model(name), "memory_sparse", **BUDGETS["memory_sparse"])
    model.generation_config.update(eos_token_id=2, suppress_tokens=[0, 1, 2])
    for part in model, TOKENIZER:
        part.save_pretrained(folder)
    return model


def answer_of(model, messages):
    inputs = TOKENIZER.apply_chat_template(messages, return_tensors="pt")
    return words(model.generate(**inputs, max_new_tokens=N_NEW, suppress_tokens=[0, 1, 2])[0, -N_NEW:].tolist())


@contextmanager
def serving(folder):
    """Starts the server, and gives a function that asks it."""
    from openai import DefaultHttpxClient, OpenAI

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", folder, "--trust-remote-code"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    variables = {"HF_HOME": str(folder.parent), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    server = subprocess.Popen(command, cwd=folder.parent, env=os.environ | variables)
    direct = DefaultHttpxClient(trust_env=False)
    client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0, http_client=direct)

    def ask(messages, stream):
        reply = client.chat.completions.create(model=str(folder), messages=messages, max_tokens=N_NEW, stream=stream)
        if not stream:
            return reply.choices[0].message.content
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply if chunk.choices)

    try:
        while server.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        assert server.poll() is None
        yield ask
    finally:
        server.terminate()
        server.wait()


@pytest.mark.outside
@pytest.mark.parametrize("name", ["nsa", "gemma3_text"])
def test_the_server_answers_as_the_model_does_alone(name, tmp_path):
    model = save(name, folder := tmp_path / "model")
    expected = [answer_of(model, messages) for messages in QUESTIONS]
    if name not in CLASSES:
        assert expected != [answer_of(tiny_model(name), messages) for messages in QUESTIONS]
    second_turn = [*QUESTIONS[0], {"role": "assistant", "content": expected[0]}, *QUESTIONS[1]]
    with serving(folder) as ask, ThreadPoolExecutor(len(QUESTIONS)) as pool:
        assert ask(QUESTIONS[0], stream=True) == expected[0]
        assert ask(second_turn, stream=False) == answer_of(model, second_turn)
        assert list(pool.map(ask, QUESTIONS, [False, True] * 2)) == expected


@pytest.mark.parametrize("name", CLASSES)
def test_the_first_architecture_is_a_class_of_transformers_that_opens_the_folder(name, tmp_path):
    """That is how the server loads a model."""
    language_model = random_model(CASES[name], RUNTIME)
    for model in language_model, language_model.model:
        model.save_pretrained(tmp_path)
        first, own = json.loads((tmp_path / "config.json").read_text())["architectures"]
        assert type(getattr(transformers, first).from_pretrained(tmp_path)) is type(model) is getattr(fewkeys, own)


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_continuous_batching_is_refused_on_stock_families(mechanism, tmp_path):
    """Where flash attention is installed, it would switch a bfloat16 model to that."""
    by_name = sparse_model("olmo2", mechanism, num_hidden_layers=1).to(torch.bfloat16)
    fewkeys.convert(by_name, mechanism).save_pretrained(tmp_path)
    for model in by_name, AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="sdpa"):
        for start in model.init_continuous_batching, lambda model=model: model.generate_batch(TOKENS.tolist()):
            with pytest.raises(ValueError, match="Continuous batching"):
                start()
        assert model.config._attn_implementation == mechanism
