"""`convert` does not guess which model is meant, or whose state an optimizer holds."""

import argparse
import json

import pytest
import torch
import transformers
from accelerate import Accelerator
from torch import nn

import distgroups as dg
from tests.checkpoint.converting.support import convert, manifest_in, tensors_in
from tests.support import models, trainers


def net():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def net_task():
    return net(), None, None


def trained(model, params):
    optimizer = torch.optim.AdamW(params)
    model(torch.randn(2, 4)).square().sum().backward()
    optimizer.step()
    return optimizer


def assert_has_state_of(model, optimizer, folder):
    other = net()
    dg.load(dg.Catalog.of(other), other, folder, fresh := torch.optim.AdamW(other.parameters()))
    for found, expected in zip(other.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close([found, fresh.state[found]], [expected, optimizer.state[expected]], rtol=0, atol=0)


@pytest.mark.parametrize("names", [["D", "D_opt", "G", "G_opt"], ["D", "D_opt", "G"], ["G", "D_opt", "G_opt"]])
def test_an_optimizer_that_may_be_another_models_must_be_chosen(names, tmp_path, cli):
    parts = {"D": net(), "G": net()}
    parts |= {f"{name}_opt": trained(model, model.named_parameters()) for name, model in parts.items()}
    torch.save({name: parts[name].state_dict() for name in names}, source := tmp_path / "last.pt")
    with pytest.raises(dg.CheckpointError, match="--optimizer-key"):
        convert(source, tmp_path / "out", key="G")
    status, printed = cli("convert", source, tmp_path / "out", "--key", "G", "--optimizer-key", "G_opt")
    if "G_opt" in names:
        assert status == 0
        assert "D_opt" in printed.partition("Left out")[2]
        assert_has_state_of(parts["G"], parts["G_opt"], tmp_path / "out")
    else:
        assert status == 2
        assert "has only: 'D_opt'" in printed


def test_accelerates_numbers_do_not_pair_a_model_with_an_optimizer(tmp_path):
    trainers.forget_earlier_trainers()
    accelerator, model = Accelerator(cpu=True), net()
    accelerator.prepare(net(), model, optimizer := trained(model, model.named_parameters()))
    accelerator.save_state(tmp_path / "state")
    trainers.forget_earlier_trainers()
    for key in "01":
        with pytest.raises(dg.CheckpointError, match="--optimizer-key"):
            convert(tmp_path / "state", tmp_path / "out", key=key)
    assert_has_state_of(model, optimizer, convert(tmp_path / "state", tmp_path / "out", key="1", optimizer_keys=["0"]))


def test_an_order_that_shapes_cannot_confirm_must_be_given(tmp_path):
    model = net()
    optimizer = trained(model, [*model[2].parameters(), *model[0].parameters()])
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, source := tmp_path / "last.pt")
    with pytest.raises(dg.CheckpointError, match=r"do not tell .* apart.*--group '\*'"):
        convert(source, tmp_path / "out", model=net())
    convert(source, tmp_path / "out", model=net(), groups=["2.*,0.*"])
    assert_has_state_of(model, optimizer, tmp_path / "out")


def test_groups_that_share_shapes_can_be_given(tmp_path, cli):
    model = net()
    optimizer = trained(model, [{"params": model[number].parameters()} for number in (2, 0)])
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, source := tmp_path / "last.pt")
    command = ("convert", source, tmp_path / "out", "--model", f"{__name__}:net_task")
    assert "--group" in cli(*command)[1]
    assert "have 2, 2 members, and the patterns match 4" in cli(*command, "--group", "*")[1]
    assert cli(*command, "--group", "2.*", "--group", "*")[0] == 0
    assert_has_state_of(model, optimizer, tmp_path / "out")


def test_an_order_is_taken_only_if_the_state_shows_every_shape(tmp_path):
    def unlike():
        return nn.Sequential(nn.Linear(4, 3, bias=False), nn.Linear(3, 2, bias=False))

    model = unlike()
    model(torch.ones(4)).sum().backward()
    for kind in (torch.optim.AdamW, torch.optim.SGD, torch.optim.Adafactor):
        (optimizer := kind(model.parameters())).step()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / kind.__name__)
    found = tensors_in(convert(tmp_path / "AdamW", tmp_path / "adam", model=unlike()))
    torch.testing.assert_close(found["1.weight/exp_avg"], 0.1 * model[1].weight.grad)
    convert(tmp_path / "SGD", tmp_path / "stateless", model=unlike())
    with pytest.raises(dg.CheckpointError, match="do not tell"):
        convert(tmp_path / "Adafactor", tmp_path / "factored", model=unlike())


@pytest.mark.parametrize(
    ("tree", "choices"),
    [
        (lambda one, other: {"student": one, "teacher": {"model": other}}, "'student', 'teacher.model'"),
        (lambda one, other: {"student": one, "model": {"weight": torch.ones(2)}}, "'student', 'model'"),
        (lambda one, other: {**one, "state_dict": other}, "'', 'state_dict'"),
    ],
)
def test_one_of_several_models_must_be_chosen_whatever_they_are_called(tree, choices, tmp_path):
    one = net().state_dict()
    torch.save(tree(one, net().state_dict()), source := tmp_path / "last.pt")
    with pytest.raises(dg.CheckpointError, match=f"under {choices}. .* --key"):
        convert(source, tmp_path / "out")
    found = tensors_in(convert(source, tmp_path / "out", key=choices.split("'")[1]))
    torch.testing.assert_close(found, dict(one), rtol=0, atol=0)


def test_counters_and_random_states_are_no_second_model(tmp_path):
    weights = net().state_dict()
    others = {"step": torch.tensor(3), "random": {"cpu": torch.get_rng_state()}, "best": {"loss": torch.tensor(0.5)}}
    torch.save({"net": weights, **others}, tmp_path / "last.pt")
    torch.testing.assert_close(tensors_in(convert(tmp_path / "last.pt", tmp_path / "out")), dict(weights))


@pytest.mark.parametrize("form", ["beside the model", "among its keys", "one level down"])
def test_a_count_of_epochs_does_not_make_a_scheduler_of_the_dict_that_has_the_model(form, tmp_path):
    model = net()
    optimizer = trained(model, model.named_parameters())
    weights = model.state_dict() if form == "among its keys" else {"model": model.state_dict()}
    tree = {**weights, "optimizer": optimizer.state_dict(), "last_epoch": 3}
    torch.save({"app": tree} if form == "one level down" else tree, tmp_path / "last.pt")
    assert_has_state_of(model, optimizer, convert(tmp_path / "last.pt", tmp_path / "out"))
    manifest = manifest_in(tmp_path / "out")
    assert (manifest["schedulers"], list(manifest["extra"].values())) == ([], [3])


def test_a_name_such_as_teacher_does_not_show_whose_the_optimizer_is(tmp_path):
    student, teacher = net(), net()
    parts = {"model": student, "teacher": teacher, "optimizer": trained(teacher, teacher.named_parameters())}
    torch.save({name: part.state_dict() for name, part in parts.items()}, tmp_path / "last.pt")
    with pytest.raises(dg.CheckpointError, match=r"'optimizer' .* 'teacher'.* --optimizer-key"):
        convert(tmp_path / "last.pt", tmp_path / "out", key="model")


def test_a_folder_with_two_models_files_or_two_engines_is_asked_about(tmp_path):
    (source := tmp_path / "source").mkdir()
    weights = {name: net().state_dict() for name in ("adapter_model.bin", "pytorch_model.bin")}
    for name, state in weights.items():
        torch.save(state, source / name)
    with pytest.raises(dg.CheckpointError, match=r"'adapter_model.bin', 'pytorch_model.bin'.* --key"):
        convert(source, tmp_path / "out")
    found = tensors_in(convert(source, tmp_path / "out", key="adapter_model.bin"))
    torch.testing.assert_close(found, dict(weights["adapter_model.bin"]))

    for tag in ("pytorch_model", "pytorch_model_1"):
        (source / tag).mkdir()
        (source / tag / "mp_rank_00_model_states.pt").touch()
        (source / "latest").write_text(tag)
    with pytest.raises(dg.CheckpointError, match="'pytorch_model', 'pytorch_model_1'"):
        convert(source, tmp_path / "engines")
    with pytest.raises(dg.CheckpointError, match="holds one model"):
        convert(source / "pytorch_model", tmp_path / "engines", key="1")


def test_trainers_own_groups_are_known_and_others_in_its_folder_are_not(tmp_path):
    trainers.forget_earlier_trainers()
    model = models.llama()
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, weight_decay=0.1, report_to="none")
    optimizer = transformers.Trainer(model, arguments).create_optimizer()
    trainers.forget_earlier_trainers()
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    optimizer.step()
    model.save_pretrained(source := tmp_path / "checkpoint-1")
    (source / "trainer_state.json").write_text(json.dumps({"global_step": 1}))
    torch.save(optimizer.state_dict(), source / "optimizer.pt")
    found = tensors_in(convert(source, tmp_path / "out", model=models.llama()))
    for name, param in model.named_parameters():
        assert torch.equal(found[f"{name}/exp_avg"], optimizer.state[param]["exp_avg"])

    optimizer.param_groups[1]["weight_decay"] = 0.1
    torch.save(optimizer.state_dict(), source / "optimizer.pt")
    with pytest.raises(dg.CheckpointError, match="--group"):
        convert(source, tmp_path / "own", model=models.llama())


class WithSettings(nn.Linear):
    def get_extra_state(self):
        return argparse.Namespace(scale=2)

    def set_extra_state(self, state):
        pass


def test_extra_state_that_cannot_be_read_is_missed_by_the_load(tmp_path):
    model = WithSettings(2, 2)
    torch.save(model.state_dict(), tmp_path / "last.pt")
    converted = convert(tmp_path / "last.pt", tmp_path / "out")
    assert dg.load(dg.Catalog.of(model), model, converted, strict=False).missing == ("_extra_state",)
