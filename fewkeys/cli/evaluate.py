"""Runs `fewkeys evaluate`."""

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
from .interrupts import quick_exit
from .loading import default_dtype
from .messages import note
from .options import config_fields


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
    with quick_exit():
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
