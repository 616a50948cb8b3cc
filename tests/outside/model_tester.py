"""ModelTesterMixin on the four models. test_model_tester.py downloads it and runs this file."""

import unittest

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES
from transformers.testing_utils import torch_device
from upstream_tests.test_modeling_common import ModelTesterMixin

import fewkeys
from tests.contract.cases import BACKBONE, CASES

NO_RANDOM_WEIGHTS = "A checkpoint that lacks weights is refused, not filled with random ones. tests/hub checks that."
SKIPPED = {
    "test_correct_missing_keys": NO_RANDOM_WEIGHTS,
    "test_keep_in_fp32_modules": "That list names what quantisers must skip. Those layers keep the type of the model.",
    "test_model_weights_reload_no_missing_tied_weights": NO_RANDOM_WEIGHTS,
    "test_model_rope_scaling_from_config_1_dynamic": "Dynamic RoPE is refused: it makes a token depend on the length.",
    "test_torch_save_load": "It loads torch's oldest pickle format, which torch 2.16 refuses for any model.",
    "test_generation_tester_mixin_inheritance": "No distribution of transformers has that mixin: see tests/generation.",
}


class Inputs:
    """What the mixin calls a model tester."""

    batch_size, seq_length, is_training = 3, 19, True

    def __init__(self, case):
        self.case = case
        vars(self).update(BACKBONE | case.fields)

    def get_config(self):
        # At the default, such a small model's attention barely shows in its output.
        return self.case.but(initializer_range=0.1).config()

    def prepare_config_and_inputs_for_common(self):
        tokens = torch.randint(self.vocab_size, (self.batch_size, self.seq_length), device=torch_device)
        mask = torch.ones_like(tokens)
        mask[1, :4] = 0
        return self.get_config(), {"input_ids": tokens, "attention_mask": mask}


class Common(ModelTesterMixin):
    has_attentions = False  # output_attentions raises: no length x length matrix is ever formed
    test_can_init_all_missing_weights_before_2023 = True  # the mixin dates a model by a copyright line

    def setUp(self):
        if reason := SKIPPED.get(self._testMethodName):
            self.skipTest(reason)
        self.model_tester = Inputs(self.case)
        # The mixin finds out from these tables which classes take labels.
        base, causal_lm = self.all_model_classes
        MODEL_MAPPING_NAMES[base.config_class.model_type] = base.__name__
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[base.config_class.model_type] = causal_lm.__name__


class TestNSA(Common, unittest.TestCase):
    case, all_model_classes = CASES["nsa"], (fewkeys.NSAModel, fewkeys.NSAForCausalLM)


class TestMemorySparse(Common, unittest.TestCase):
    case, all_model_classes = CASES["memory_sparse"], (fewkeys.MemorySparseModel, fewkeys.MemorySparseForCausalLM)


class TestGrowingMemory(Common, unittest.TestCase):
    case = CASES["growing_memory"].but(num_hidden_layers=2, kv_share_group=1)
    all_model_classes = (fewkeys.GrowingMemoryModel, fewkeys.GrowingMemoryForCausalLM)


class TestMoSRAH(Common, unittest.TestCase):
    case, all_model_classes = CASES["mosrah"], (fewkeys.MoSRAHModel, fewkeys.MoSRAHForCausalLM)
