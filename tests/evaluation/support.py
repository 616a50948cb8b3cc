"""A tokenizer of single characters, and a text for it, that fit the tiny stock models."""

import random
import string

from tokenizers import Tokenizer, decoders, models, processors
from transformers import PreTrainedTokenizerFast

from tests.stock.families import tiny_model

LENGTH = 800  # four codes, a chain and a list take about 450 characters
CHARACTERS = ["<pad>", "<s>", "</s>", *string.ascii_letters, *string.digits, " ", ".", "\n"]
TEXTS = ["".join(random.Random(n).choices(string.ascii_lowercase + "    .", k=3000)) for n in range(2)]


def character_tokenizer():
    backend = Tokenizer(models.BPE({character: n for n, character in enumerate(CHARACTERS)}, []))
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def long_model(family="llama", **fields):
    return tiny_model(family, "sdpa", **{"max_position_embeddings": 2048, "num_hidden_layers": 2, **fields})
