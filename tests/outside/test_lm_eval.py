"""lm-evaluation-harness loads a saved model by its path, and scores it on tasks made from a local file."""

import json

import pytest
import torch

from tests.contract.harness import logits_of, random_model, random_tokens
from tests.contract.runtimes import RUNTIMES, Runtime
from tests.generation.support import every_mechanism, generate, word_tokenizer

pytestmark = pytest.mark.outside

RUNTIME = Runtime(*RUNTIMES["tiled-float32"], "cpu")
LENGTHS = [25, 14, 19]  # so a batch is padded


def define_tasks(folder, documents):
    (data := folder / "documents.jsonl").write_text("\n".join(map(json.dumps, documents)))
    source = dict(data_files={"test": str(data)}, cache_dir=str(folder / "datasets"))
    common = dict(dataset_path="json", dataset_kwargs=source, test_split="test", doc_to_text="prompt")
    return [
        common
        | dict(
            task="choose",
            output_type="multiple_choice",
            doc_to_choice="choices",
            doc_to_target="best",
            metric_list=[dict(metric="acc", aggregation="mean", higher_is_better=True)],
        ),
        common
        | dict(
            task="continue",
            output_type="generate_until",
            doc_to_target="continuation",
            generation_kwargs=dict(max_gen_toks=4, until=["."], do_sample=False),
            metric_list=[dict(metric="exact_match", aggregation="mean", higher_is_better=True)],
        ),
    ]


def log_probability(model, prompt, answer):
    logits = logits_of(model, torch.cat([prompt, answer])[None])[0, len(prompt) - 1 : -1]
    return logits.log_softmax(1).gather(1, answer[:, None]).sum()


@every_mechanism
def test_the_harness_gets_the_models_own_scores(case, tmp_path):
    import lm_eval  # only the `outside` extra has it
    from lm_eval.tasks import TaskManager

    model, tokenizer = random_model(case, RUNTIME), word_tokenizer()
    model.save_pretrained(tmp_path / "model")
    tokenizer.eos_token = tokenizer.pad_token  # the harness needs one
    tokenizer.save_pretrained(tmp_path / "model")
    answers, documents, expected = random_tokens(RUNTIME, 3, 2, seed=1).clamp(min=1), [], []
    for row, length in zip(random_tokens(RUNTIME, 3).clamp(min=1), LENGTHS, strict=True):
        prompt = row[:length]
        expected.append(torch.stack([log_probability(model, prompt, answer) for answer in answers]))
        continuation = generate(model, prompt[None], max_new_tokens=4).sequences[0, length:]
        documents.append(
            dict(
                prompt=tokenizer.decode(prompt),
                choices=tokenizer.batch_decode(answers),
                best=int(expected[-1].argmax()),
                continuation=tokenizer.decode(continuation, skip_special_tokens=True),
            )
        )
    report = lm_eval.simple_evaluate(
        model="hf",
        model_args=dict(pretrained=str(tmp_path / "model")),
        tasks=define_tasks(tmp_path, documents),
        task_manager=TaskManager(include_defaults=False),
        batch_size=3,
        device="cpu",
        bootstrap_iters=0,
    )
    scores = [[score for score, _ in sample["filtered_resps"]] for sample in report["samples"]["choose"]]
    RUNTIME.assert_close(torch.tensor(scores), torch.stack(expected))
    assert report["results"]["choose"]["acc,none"] == 1
    assert report["results"]["continue"]["exact_match,none"] == 1
