import pytest
from transformers import LlamaForCausalLM

import distgroups as dg
from tests.integrations.test_accelerate import assert_engaged
from tests.integrations.test_trainer import make_trainer, one_process
from tests.support import models, ranks


def train_and_save(backend, folder):
    trainer, plan = make_trainer(backend, folder)
    dg.prepare_trainer(trainer, plan)
    trainer.train()
    assert_engaged(trainer.model_wrapped, backend)
    trainer.save_model()
    return trainer.accelerator.state.fsdp_plugin.state_dict_type.name


@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2"])
def test_save_model_writes_the_model_under_a_sharded_state_dict(backend, tmp_path):
    assert ranks.same(ranks.run(2, train_and_save, backend, tmp_path)) == "SHARDED_STATE_DICT"
    saved = dict(LlamaForCausalLM.from_pretrained(tmp_path).named_parameters())
    assert models.distance(saved, one_process()[0]) < 5e-6
