"""The real client, against a loopback server."""

import pytest
from huggingface_hub import ModelCard

from tests.contract.cases import CLASSES
from tests.hub.models import TOKENS, assert_same_state, code_block, contents, save_tokenizer, tiny, tiny_llama

USERS_CARD = b"My own words, with no metadata.\r\n"
TRAIN = """
from transformers import Trainer, TrainingArguments
options = dict(max_steps=1, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True)
arguments = TrainingArguments(folder, push_to_hub=True, hub_model_id=repo, **options)
trainer = Trainer(load(source), arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens])
trainer.train()
"""
STATE = "result = state_of(trainer.model.eval(), tokens)"


@pytest.fixture
def repo(request):
    return f"tester/{request.node.name.replace('[', '.').rstrip(']')}"


@pytest.fixture
def push(full, tmp_path, repo):
    def push(name="nsa", **options):
        (model := tiny(name)).save_pretrained(tmp_path / "model")
        code = "model = load(source); model.push_to_hub(repo, **options)"
        full.run(code, source=tmp_path / "model", repo=repo.partition("/")[2], options=options)
        return model

    return push


def card_of(hub, repo):
    return ModelCard(hub.files(repo)["README.md"].decode())


@pytest.mark.parametrize("name", CLASSES)
def test_push_pull_and_push_again(name, push, repo, hub, bare, second_bare):
    model = push(name)
    assert_same_state(bare.state_of(repo, TOKENS), model)
    bare.run("model.push_to_hub(repo)", repo=f"{repo}-again")
    snippet = code_block(card_of(hub, f"{repo}-again").text, "python")
    assert f'"{repo}-again"' in snippet
    assert_same_state(second_bare.run(snippet + "result = state_of(model, tokens)", tokens=TOKENS.tolist()), model)


def test_trainers_pushes_carry_the_code(repo, full, bare, tmp_path):
    tiny("mosrah").save_pretrained(tmp_path / "model")
    code, folders = TRAIN + "trainer.push_to_hub()\n" + STATE, dict(source=tmp_path / "model", folder=tmp_path / "run")
    assert full.run(code, repo=repo, tokens=TOKENS.tolist(), **folders) == bare.state_of(repo, TOKENS)


def test_the_pushes_during_training_have_the_code(repo, full, bare, tmp_path):
    tiny("nsa").save_pretrained(start := tmp_path / "start")
    result = full.run(TRAIN + STATE, source=start, folder=tmp_path / "run", repo=repo, tokens=TOKENS.tolist())
    assert result == bare.state_of(repo, TOKENS)


def test_an_interrupted_download_resumes(push, repo, hub, bare):
    model = push()
    hub.withheld = {"fewkeys__ops__tiled__tile.py"}
    try:
        with pytest.raises(pytest.fail.Exception, match="403"):
            bare.run("load(source)", source=repo)
    finally:
        hub.withheld = set()
    assert_same_state(bare.state_of(repo, TOKENS), model)


def test_a_push_replaces_the_earlier_model_and_its_card(push, repo, hub, full):
    push("nsa")
    hub.files(repo)["notes.py"] = b"# mine"
    model = push("mosrah", max_shard_size="20KB", tags="extra")
    assert {"model.safetensors", "fewkeys__modeling__nsa.py", "notes.py"} & hub.files(repo).keys() == {"notes.py"}
    assert card_of(hub, repo).data.tags == ["fewkeys", "mosrah", "extra"]
    assert_same_state(full.state_of(repo, TOKENS), model)


@pytest.mark.parametrize("edited", [False, True])
def test_a_push_keeps_a_users_card(edited, push, repo, hub):
    push()
    push()  # the client now has the unedited card in its cache
    card = hub.files(repo)["README.md"].replace(b"## Use", b"## Usage") if edited else USERS_CARD
    hub.files(repo)["README.md"] = card
    push("mosrah")
    assert hub.files(repo)["README.md"] == card


def test_pushing_a_tokenizer_does_not_make_the_card_a_users(push, repo, hub, full, tmp_path):
    save_tokenizer(tmp_path / "tokenizer")
    for name in ("nsa", "mosrah"):
        code = "from transformers import AutoTokenizer; AutoTokenizer.from_pretrained(folder).push_to_hub(repo)"
        full.run(code, folder=tmp_path / "tokenizer", repo=repo)
        push(name)
        assert name in card_of(hub, repo).data.tags


def test_a_branch_or_pull_request_leaves_main_alone(push, repo, hub):
    push(revision="trial", private=True)
    push(create_pr=True)
    assert repo in hub.private and not hub.files(repo)
    assert "config.json" in hub.files(repo, "trial") and hub.files(repo, "trial") == hub.files(repo, "refs/pr/1")


def test_save_and_push_sends_the_model_and_the_users_card_only(repo, hub, full, tmp_path):
    tiny("nsa").save_pretrained(tmp_path)
    (tmp_path / "README.md").write_bytes(USERS_CARD)
    expected = contents(tmp_path)
    (tmp_path / "private notes.txt").write_text("not for the Hub")
    code = "load(folder).save_pretrained(folder, push_to_hub=True, repo_id=repo, private=True)"
    full.run(code, folder=tmp_path, repo=repo)
    assert hub.files(repo) == expected and repo in hub.private
    assert (tmp_path / "README.md").read_bytes() == USERS_CARD


@pytest.mark.parametrize("licence", ["mit", None])
def test_the_base_model_and_its_licence_survive(licence, repo, hub, full, bare, tmp_path):
    tiny_llama().save_pretrained(tmp_path / "base")
    save_tokenizer(tmp_path / "base")
    card = {"README.md": f"---\nlicense: {licence}\n---\n".encode()} if licence else {}
    hub.publish(base := f"{repo}-base", contents(tmp_path / "base") | card)
    full.run("fewkeys.convert(base, 'nsa').save_pretrained(folder)", base=base, folder=tmp_path / "converted")
    bare.run("load(folder).push_to_hub(repo)", folder=tmp_path / "converted", repo=repo)
    card = card_of(hub, repo)
    assert (card.data.base_model, card.data.license) == (base, licence)
    assert str(tmp_path).encode() not in b"".join(hub.files(repo).values())
    assert bare.run(code_block(card.text, "python") + "result = tokenizer.name_or_path") == base


@pytest.mark.parametrize("path", ["runs/first", "/home/someone/runs/first"])
def test_a_folder_that_has_gone_is_not_taken_for_a_hub_id(path, full):
    assert full.run("result = fewkeys.integrations.hub.card.source_metadata(path)", path=path) == {}


def test_a_read_only_cache_still_gives_the_sources_licence(hub, full, tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    hub.publish("maker/cached", contents(tmp_path) | {"README.md": b"---\nlicense: mit\n---\n"})
    code = """
        import os
        from unittest import mock
        from huggingface_hub import constants
        source, make = load("maker/cached"), os.makedirs

        def refuse(path, *args, **kwargs):  # modes don't bind a root user
            if str(path).startswith(constants.HF_HUB_CACHE):
                raise PermissionError(13, "Permission denied")
            return make(path, *args, **kwargs)

        with mock.patch("os.makedirs", refuse):
            result = fewkeys.convert(source, "nsa").config.card_metadata
    """
    assert full.run(code) == {"base_model": "maker/cached", "license": "mit"}


def test_an_adapter_is_pushed_only_once_its_base_is(hub, full, tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    code = """
        import peft, pytest
        def adapted(model):
            return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
        with pytest.raises(ValueError, match="Save the base first"):
            adapted(fewkeys.convert(path, "nsa")).push_to_hub("adapter")
        (model := fewkeys.convert(path, "nsa")).push_to_hub("adapters-base")
        adapted(model).push_to_hub("adapter")
        result = model.name_or_path, peft.PeftConfig.from_pretrained("tester/adapter").base_model_name_or_path
    """
    assert full.run(code, path=tmp_path) == ["tester/adapters-base"] * 2


def test_trainer_keeps_our_card_and_the_users(hub, full, tmp_path):
    tiny("nsa").save_pretrained(tmp_path / "start")
    full.run(TRAIN, folder=tmp_path / "run", repo="carded", source=tmp_path / "start", tokens=TOKENS.tolist())
    full.run("trainer.push_to_hub()")
    files = hub.files("tester/carded")
    assert b"# tester/carded" in files["README.md"]
    files["README.md"] = b"Edited on the Hub."
    full.run("trainer.push_to_hub()")
    assert files["README.md"] == b"Edited on the Hub."
    (tmp_path / "run" / "README.md").write_text("Edited here.")
    full.run("trainer.push_to_hub()")
    assert files["README.md"] == b"Edited here."
