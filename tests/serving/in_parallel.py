"""What each of torchrun's processes does for test_tensor_parallel.py. One process on its own gives what to expect."""

import os
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import fewkeys
from tests.contract.cases import CASES
from tests.contract.harness import probe, random_model
from tests.contract.runtimes import Runtime
from tests.stock.families import BUDGETS, tiny_model

TOKENS = torch.randint(3, 60, (2, 2400), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = torch.arange(43) >= torch.tensor([[7], [0]])

OURS = {name: CASES[name] for name in ("nsa", "nsa-key-tokens", "nsa-per-layer")}
OURS |= {name: CASES[name] for name in ("memory_sparse-pretrained", "memory_sparse-layer", "memory_sparse-ternary")}
OURS |= {name: CASES[name] for name in ("growing_memory", "mosrah")}
OURS["memory_sparse-global"] = CASES["memory_sparse"].but(num_local_heads=0)
OURS["nsa-odd"] = CASES["nsa"].but(num_attention_heads=3, num_key_value_heads=3, vocab_size=61)
STOCK = {"llama-nsa": ("llama", "nsa"), "gemma3_text-nsa": ("gemma3_text", "nsa")}
STOCK |= {f"{family}-memory_sparse": (family, "memory_sparse") for family in ("llama", "olmo2")}
CONVERTED = "converted-gemma3_text"
RUNS = [*OURS, *STOCK, CONVERTED]

# Past 2,048 tokens. The prefill is sampled in float64. The CPU kernels, which rank quantised keys, need float32: there
# the model has one layer, whose projections sum nothing, so that no difference in rounding comes before a quantiser.
SAMPLED = {"dtype": torch.float64, "layers": 2, "prefill_threshold": 0.5}
QUANTISED = {"dtype": torch.float32, "layers": 1, "attention_backend": "llvm", "prefill_threshold": 0}
LONG = {"sampled": SAMPLED, "4-bit": QUANTISED, "int8": QUANTISED | {"cache_dtype": "int8"}}
LONG_RUNS = [(mechanism, kind, "by name") for mechanism in BUDGETS for kind in LONG]
LONG_RUNS += [("memory_sparse", "4-bit", "converted"), ("nsa", "sampled", "converted")]


def save_models(folder):
    for name, case in OURS.items():
        case = case.but(**{"vocab_size": 62} | case.fields)
        random_model(case, Runtime("tiled", torch.float64, "cpu")).save_pretrained(folder / name)
    for name, (family, mechanism) in STOCK.items():
        tiny_model(family, fewkeys=BUDGETS[mechanism], vocab_size=62).save_pretrained(folder / name)
    for layers in 1, 2:
        source = tiny_model("llama", vocab_size=62, max_position_embeddings=4096, num_hidden_layers=layers)
        for name, weight in source.named_parameters():
            if layers == 1 and name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
                weight.data = 3 * weight.data * (weight.abs() == weight.abs().amax(1, keepdim=True))
        source.save_pretrained(folder / f"by name {layers}")
    for mechanism, kind, route in LONG_RUNS:
        if route == "converted":
            source = str(folder / f"by name {LONG[kind]['layers']}")
            fewkeys.convert(source, mechanism, **BUDGETS[mechanism]).save_pretrained(folder / f"long {mechanism}")
    source = tiny_model("gemma3_text", vocab_size=62)
    fewkeys.convert(source, "memory_sparse", **BUDGETS["memory_sparse"]).save_pretrained(folder / CONVERTED)


def load(folder, name, **options):
    options |= {"attn_implementation": STOCK[name][1]} if name in STOCK else {}
    return AutoModelForCausalLM.from_pretrained(folder / name, dtype=torch.float64, **options)


def generated(model, tokens, **options):
    output = model.generate(tokens, max_new_tokens=4, output_logits=True, return_dict_in_generate=True, **options)
    return {"tokens": output.sequences, "logits": torch.stack(output.logits)}, output


def results_of(model):
    tokens, mask = TOKENS[:, :43], LEFT_PADDED.long()
    results, output = generated(model, tokens, attention_mask=mask)
    cache = output.get("cache") or output["past_key_values"]
    static, _ = generated(model, tokens, attention_mask=mask, cache_implementation="static", disable_compile=True)
    results |= {"static": static["logits"], "cache bytes": cache.nbytes}
    for row in tokens:  # the second adds to the first one's gradients
        probe(logits := model(row[None], use_cache=False).logits).backward()
    results["one pass"] = logits.detach()
    gradients = {key: x.grad for key, x in model.named_parameters() if x.grad is not None}
    gradients = gradients if model.config.model_type.startswith("fewkeys") else {}  # a family's plan sums its own
    return results | {
        "gradients": {key: x.full_tensor() if hasattr(x, "placements") else x for key, x in gradients.items()}
    }


def long_results(folder, run, **options):
    """A long row beside one that keeps the mechanism's own rule, and then drafts."""
    mechanism, kind, route = run
    fields = dict(LONG[kind])
    options |= {"dtype": fields.pop("dtype"), "attn_implementation": mechanism}
    stock = folder / f"by name {fields.pop('layers')}"
    if route == "converted":
        model = AutoModelForCausalLM.from_pretrained(folder / f"long {mechanism}", **fields, **options)
    else:
        model = AutoModelForCausalLM.from_pretrained(stock, **options)
        model.config.fewkeys = BUDGETS[mechanism] | fields
    mask = (torch.arange(TOKENS.shape[1]) >= torch.tensor([[0], [2300]])).long()
    results, output = generated(model, TOKENS, attention_mask=mask)
    cache = output.get("cache") or output["past_key_values"]
    drafted, _ = generated(model, TOKENS[:1], prompt_lookup_num_tokens=3)
    return results | {"drafted": drafted["logits"]}, cache.prefill.keys_per_query


def refusal(call):
    try:
        call()
    except ValueError as error:
        return str(error)


def main(folder):
    results = {name: results_of(load(folder, name, tp_plan="auto")) for name in RUNS}
    results |= {run: long_results(folder, run, tp_plan="auto")[0] for run in LONG_RUNS}
    load(folder, "nsa", tp_plan="auto").save_pretrained(folder / "saved again")
    plan = {"model.layers.*.self_attn.q_proj": "colwise", "model.layers.*.self_attn.o_proj": "rowwise"}
    results["own plan"] = refusal(lambda: load(folder, "memory_sparse-ternary", tp_plan=plan))
    torch.save(results, folder / f"{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
