"""What `Trainer` does by itself on several GPUs: replicas without parameters of their own, one in each thread."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.parallel import replicate

from tests.training.common import (
    DOCUMENTS,
    assert_same_gradients,
    each_variant,
    expected_step,
    gradients_of,
    model_of,
    padded,
)


@each_variant
def test_replicas_in_threads_give_the_gradients_of_one_model(case, monkeypatch):
    def broadcast(tensors, devices, detach=False):
        return [[tensor.clone() for tensor in tensors] for _ in devices]

    def loss_of(replica, documents):
        return replica(**padded(documents), num_items_in_batch=count).loss.sum()

    monkeypatch.setattr(importlib.import_module(replicate.__module__), "_broadcast_coalesced_reshape", broadcast)
    model, count = model_of(case), torch.tensor([[sum(len(document) - 1 for document in DOCUMENTS)]])
    _, expected = expected_step(model)
    with ThreadPoolExecutor(2) as threads:
        sum(threads.map(loss_of, replicate(model, [0, 1]), [DOCUMENTS[:2], DOCUMENTS[2:]])).backward()
    assert_same_gradients(gradients_of(model), expected)
