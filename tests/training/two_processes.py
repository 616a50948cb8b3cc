"""What each of two processes runs for test_distributed.py. The first one saves the results into the given folder."""

import sys
from pathlib import Path
from unittest.mock import patch

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

import fewkeys
from tests.stock.families import tiny_model
from tests.training import test_run
from tests.training.common import (
    DOCUMENTS,
    MECHANISMS,
    VARIANTS,
    adapted,
    first_step,
    gradients_of,
    model_of,
    padded,
    trainer_of,
)

REENTRANT = dict(gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": True})


def under_ddp(model, folder, **options):
    """With one document per batch, one process meets an input too short for a block or a round."""
    options |= dict(per_device_train_batch_size=1, gradient_accumulation_steps=2, max_steps=2)
    trainer = trainer_of(model, folder, ddp_find_unused_parameters=False, **options)
    fewkeys.log_routing(trainer)
    _, gradients = first_step(trainer)
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    return gradients | {name: torch.tensor(value) for name, value in trainer.state.log_history[0].items()}


def taught_under_ddp(folder):
    """`fewkeys.train`, whose output layer runs outside DDP's forward. One step takes all the rows."""
    model, seen = model_of(MECHANISMS["mosrah"], torch.float32), {}
    with (
        patch("fewkeys.utils.losses._CPU_CHUNK", 7 * test_run.SIZE),
        patch("datasets.config.HF_DATASETS_CACHE", folder),
        register_optimizer_step_pre_hook(lambda *_: seen.update(gradients_of(model))),
    ):
        fewkeys.train(
            model,
            folder / "taught",
            data=test_run.dataset(test_run.DOCUMENTS),
            tokenizer=test_run.TOKENIZER,
            length=test_run.LENGTH,
            teacher=tiny_model("llama", vocab_size=test_run.SIZE),
            **dict(held_out=0, save_strategy="no", use_cpu=True, max_grad_norm=0, label_smoothing_factor=0.1),
            **dict(per_device_train_batch_size=1, gradient_accumulation_steps=2),
        )
    return seen


def fsdp_accelerator():
    """accelerate turns FSDP on only for accelerators, so on a CPU we set the fields that it would."""
    accelerator = Accelerator(cpu=True)
    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
    )
    return accelerator


def under_fsdp(model, accelerator):
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    count = sum(len(document) - 1 for document in DOCUMENTS) / accelerator.num_processes
    for document in DOCUMENTS[accelerator.process_index :: accelerator.num_processes]:
        accelerator.backward(model.train()(**padded([document]), num_items_in_batch=count).loss)
    results = {
        name.replace("_checkpoint_wrapped_module.", ""): gradient.full_tensor()
        for name, gradient in gradients_of(model).items()
    }
    with torch.no_grad():
        results["logits"] = model.eval()(torch.tensor(DOCUMENTS[:1]), use_cache=False).logits
    assert not any(getattr(module, "_rounded_from", None) for module in model.modules())  # no whole copy is kept
    return results


def main(folder):
    def save(name, results):
        if torch.distributed.get_rank() == 0:
            save_file({key: value.contiguous() for key, value in results.items()}, folder / f"{name}.safetensors")

    for name, case in VARIANTS.items():
        save(f"ddp-{name}", under_ddp(model_of(case), folder))
    for name, case in MECHANISMS.items():
        save(f"ddp-lora-{name}", under_ddp(adapted(case), folder))
        save(f"ddp-checkpointing-{name}", under_ddp(model_of(case), folder, **REENTRANT))
    save("ddp-taught", taught_under_ddp(folder))
    accelerator = fsdp_accelerator()
    for name, case in VARIANTS.items():
        save(f"fsdp-{name}", under_fsdp(model_of(case), accelerator))
    for name, case in MECHANISMS.items():
        save(f"fsdp-lora-{name}", under_fsdp(adapted(case), accelerator))
    accelerator.state.fsdp_plugin.activation_checkpointing = True
    for name, case in MECHANISMS.items():
        save(f"fsdp-checkpointing-{name}", under_fsdp(model_of(case), accelerator))
    accelerator.state.fsdp_plugin.set_mixed_precision("bf16", override=True)
    for name, case in MECHANISMS.items():
        save(f"fsdp-bfloat16-{name}", under_fsdp(model_of(case, torch.float32), accelerator))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
