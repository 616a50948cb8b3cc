"""Compare sparse attention with the dense source and with a plain window: right answers, perplexity and speed."""

import argparse
import time
from pathlib import Path

from ..data.files import read_texts
from ..evaluation.api import checked_request, evaluate
from ..integrations.hub.folder import replacing
from ..integrations.hub.output import Output
from ..modeling.mechanisms import MECHANISMS
from ..utils.disk import explain_full_cache, explain_full_disk
from ..utils.loading import config_of, load_tokenizer
from .loading import default_dtype
from .messages import note
from .options import add_data_arguments, add_model_arguments, config_fields, count, folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, one_mechanism=False)
    parser.add_argument("converted", nargs="*", metavar="CONVERTED", help="fewkeys models that were made from MODEL")
    parser.add_argument(
        "--attention",
        choices=list(MECHANISMS),
        nargs="+",
        default=[],
        help="default: nsa and memory_sparse, unless CONVERTED is given or MODEL has a budget",
    )
    add_data_arguments(parser)
    parser.add_argument(
        "--length", type=count, nargs="+", metavar="N", help="in tokens; default: 4096 8192, or what the model has"
    )
    parser.add_argument("--facts", type=count, default=40, metavar="N", help="codes to recall; default: %(default)s")
    for task, what in {"chains": "chains of references to follow", "lists": "lists to gather"}.items():
        parser.add_argument(f"--{task}", type=int, metavar="N", help=f"{what}; default: a quarter of --facts")
    parser.add_argument(
        "--passages", type=count, default=1, metavar="N", help="that share the questions; default: 1, if they fit"
    )
    parser.add_argument("--no-perplexity", action="store_true", help="save the second reading that perplexity needs")
    parser.add_argument("--no-window", action="store_true", help="leave out the plain window")
    parser.add_argument("--seed", type=int, default=0, help="for the questions; default: %(default)s")
    parser.add_argument("--output", type=folder, metavar="FOLDER", help="new or empty; default: evaluation-DATE-TIME")


def run(arguments: argparse.Namespace) -> None:
    output = arguments.output or Path(time.strftime("evaluation-%Y%m%d-%H%M%S"))
    Output(output).check_folder([])
    source, converted, fields = arguments.model, arguments.converted, config_fields(arguments, evaluate)
    config = config_of(source)
    if isinstance(base := (getattr(config, "card_metadata", None) or {}).get("base_model"), str):
        note(f"Comparing {source} with its source, {base}.")
        source, converted, config = base, [source, *converted], config_of(base)
    models = [*arguments.attention, *map(_not_a_mechanism, converted)]
    checked_request(config, models, arguments.length, fields)  # before the data, which may take long to fetch
    tokenizer = load_tokenizer(arguments.tokenizer or source)
    with explain_full_cache():
        texts = read_texts(arguments.data, arguments.column, arguments.split)
    report = evaluate(
        source,
        *models,
        data=texts,
        tokenizer=tokenizer,
        lengths=arguments.length,
        n_facts=arguments.facts,
        n_chains=arguments.chains,
        n_lists=arguments.lists,
        n_passages=arguments.passages,
        perplexity=not arguments.no_perplexity,
        window=not arguments.no_window,
        seed=arguments.seed,
        dtype=arguments.dtype or default_dtype(arguments.device, config.dtype),
        device=arguments.device,
        **fields,
    )
    print(report, flush=True)
    if len(report.rows) == 1:
        note(f"To compare {source} with its dense source, name that first: fewkeys evaluate SOURCE {source} ...")
    with explain_full_disk(output, "or choose another --output"), replacing(output) as new:
        report.save(new)
    note(f"Wrote results.json and the plots to {output}.")


def _not_a_mechanism(name: str) -> str:
    """People name a converted model's folder after its mechanism."""
    return f"./{name}" if name in MECHANISMS and Path(name).is_dir() else name
