"""Whatever is in `state_dict()` is saved, and comes back."""

import io
import json

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

import distgroups as dg
from tests.support import models, ranks
from tests.support.jobs import Job

pytestmark = pytest.mark.filterwarnings("error::distgroups.DistgroupsWarning")


def round_trip(model, other, folder, catalog=None, **kwargs):
    dg.save(catalog or dg.Catalog.of(model), model, folder, **kwargs)
    assert dg.load(dg.Catalog.of(other), other, folder) == dg.LoadResult()
    return other


def quantized(kind, seed):
    import bitsandbytes as bnb

    torch.manual_seed(seed)
    if kind == "int8":
        layer = bnb.nn.Linear8bitLt(128, 64, has_fp16_weights=False)
    else:
        layer = bnb.nn.Linear4bit(128, 64, compress_statistics=kind == "nested", quant_type="nf4")
    layer.weight.data *= 50**seed
    return nn.Sequential(layer, nn.PReLU()).to("cpu")


@pytest.mark.parametrize("kind", ["4bit", "nested", "int8"])
def test_a_quantized_layer_keeps_its_scales(kind, tmp_path):
    model, other, x = quantized(kind, 0), quantized(kind, 1), torch.randn(2, 128)
    assert not model[0].weight.is_floating_point()
    dg.save(dg.Catalog.of(model), model, tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() == model.state_dict().keys()
    assert dg.load(dg.Catalog.of(other), other, tmp_path) == dg.LoadResult()
    assert torch.equal(other(x), model(x))


def test_the_scales_of_a_frozen_layer_are_left_out_with_it(tmp_path):
    model, other = quantized("nested", 0), quantized("nested", 1)
    scales = other[0].weight.quant_state.absmax.clone()
    round_trip(model, other, tmp_path, trainable_only=True)
    assert load_file(tmp_path / "model.safetensors").keys() == {"0.bias", "1.weight"}
    assert torch.equal(other[0].weight.quant_state.absmax, scales)


def test_weights_without_their_scales_are_a_warning(tmp_path):
    model = quantized("4bit", 0)
    save_file({name: param.data for name, param in model.named_parameters()}, tmp_path / "model.safetensors")
    with pytest.warns(dg.DistgroupsWarning, match="0.weight.absmax"):
        assert "0.weight.absmax" in dg.load(dg.Catalog.of(model), model, tmp_path).missing


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_packed_weight_that_cannot_be_stored_is_refused_by_name(tmp_path):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4), nn.PReLU()), {nn.Linear})
    with pytest.raises(dg.CheckpointError, match=r"0\._packed_params"):
        dg.save(dg.Catalog.of(model), model, tmp_path)
    dg.save(dg.Catalog.of(model), model, tmp_path, trainable_only=True)
    assert load_file(tmp_path / "model.safetensors").keys() == {"1.weight"}


class Stateful(nn.Module):
    """It has no parameters."""

    def __init__(self, state=None):
        super().__init__()
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


STATES = [
    7,
    torch.arange(3),
    {"history": [torch.ones(2), (1, "a")], 3: {None}, "dtype": torch.bfloat16, "raw": b"\xff", "best": float("inf")},
]


@pytest.mark.parametrize("state", STATES, ids=type)
def test_extra_state_comes_back_as_it_was(state, tmp_path):
    other = round_trip(nn.Sequential(Stateful(state)), nn.Sequential(Stateful()), tmp_path)
    assert repr(other[0].state) == repr(state)


def test_extra_state_in_a_byte_stream(tmp_path):
    assert round_trip(Stateful(io.BytesIO(b"fp8")), Stateful(), tmp_path).state.read() == b"fp8"


def test_extra_state_on_one_side_only_is_a_name_that_does_not_fit(tmp_path, cli):
    with_state, without = nn.Sequential(nn.PReLU(), Stateful(1)), nn.Sequential(nn.PReLU())
    for saved, loaded, side in ((with_state, without, "unexpected"), (without, with_state, "missing")):
        dg.save(dg.Catalog.of(saved), saved, tmp_path / side)
        with pytest.raises(dg.CheckpointError, match=rf"{side}: 1\._extra_state"):
            dg.load(dg.Catalog.of(loaded), loaded, tmp_path / side)
    assert cli("diff", tmp_path / "missing", tmp_path / "unexpected") == (1, "1._extra_state: extra state differs\n")


def hooked(scale, reads_back):
    module = nn.PReLU()
    module.scale = scale
    module.register_state_dict_post_hook(
        lambda module, state, prefix, metadata: state.update({f"{prefix}scale": torch.tensor(module.scale)})
    )
    if reads_back:
        module.register_load_state_dict_pre_hook(
            lambda module, state, prefix, *_: setattr(module, "scale", state.pop(f"{prefix}scale").item())
        )
    return nn.Sequential(module)


def test_what_a_hook_adds_is_saved_and_a_module_that_ignores_it_is_named(tmp_path):
    assert round_trip(hooked(2.0, True), hooked(3.0, True), tmp_path)[0].scale == 2
    with pytest.warns(dg.DistgroupsWarning, match=r"other values of 0\.scale"):
        round_trip(hooked(2.0, False), hooked(3.0, False), tmp_path)


def with_state(seed):
    model = models.tiny(seed)
    model.blocks[0].mlp.counter = Stateful({"seen": torch.full((seed + dist.get_rank() + 1,), seed)})
    model.blocks[1].register_buffer("edges", (torch.eye(3) * seed).to_sparse())
    return model


def sharded_with_state(backend, folder):
    job = Job(backend, make=lambda: with_state(2))
    dg.save(job.plan, job.model, folder)
    digests = dg.digest(job.plan, job.model, version=2)
    assert digests == dg.digest(job.plan, folder, version=2)
    assert "blocks.1.edges/values" in digests
    other = Job(backend, make=lambda: with_state(1))
    dg.load(other.plan, other.model, folder)
    return other.module.blocks[0].mlp.counter.state["seen"].tolist(), other.module.blocks[1].edges.values().tolist()


@ranks.on_both_stores
@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2"])
def test_under_sharding_each_ranks_state_is_saved(backend, tmp_path):
    assert ranks.run(2, sharded_with_state, backend, tmp_path) == [([2] * 3, [2] * 3), ([2] * 4, [2] * 3)]


def with_buffer(tensor):
    model = nn.PReLU()
    model.register_buffer("table", tensor)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_buffer_is_saved_without_its_zeros(layout, tmp_path):
    saved = torch.sparse_coo_tensor([[0, 999], [5, 7]], [1.0, 2.0], (1000, 1000)).coalesce().to_sparse(layout=layout)
    other = round_trip(with_buffer(saved), with_buffer(torch.eye(1000).to_sparse(layout=layout)), tmp_path)
    assert other.table.layout == layout
    assert torch.equal(other.table.to_dense(), saved.to_dense())
    assert (tmp_path / "model.safetensors").stat().st_size < 1000


def test_an_expanded_buffer_loads_and_an_expanded_parameter_is_refused_first(tmp_path):
    saved = with_buffer(torch.arange(12).view(3, 4))
    saved.weight.data += 1
    assert torch.equal(round_trip(saved, with_buffer(torch.arange(4).expand(3, -1)), tmp_path).table, saved.table)
    model = nn.ParameterList([torch.zeros(1), torch.zeros(1).expand(2)])
    with pytest.raises(dg.CheckpointError, match="share memory"):
        dg.update(dg.Catalog.of(model), model, {"0": torch.ones(1), "1": torch.ones(2)})
    assert model[0] == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*reduce_range")
@pytest.mark.parametrize("cataloged", ["before", "after"])
def test_quantization_aware_training_resizes_its_buffers_and_goes_on(cataloged, tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(4, 3))
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig("fbgemm")
        return torch.ao.quantization.prepare_qat(model)

    model, x = make(), torch.randn(5, 4)
    before = dg.Catalog.of(model)
    dg.save(before, model, tmp_path)  # which must not stop them from resizing
    model(x)
    other = round_trip(model, make(), tmp_path, before if cataloged == "before" else None)
    assert other[0].weight_fake_quant.scale.shape == (3,)
    assert torch.equal(other(2 * x), model(2 * x))
    assert dg.verify(before, model).findings == ()


def test_a_buffer_that_grew_in_training_grows_on_loading_and_no_other_does(tmp_path):
    model = with_buffer(torch.ones(1))
    catalog = dg.Catalog.of(model)
    model.table = torch.arange(3.0)
    assert round_trip(model, with_buffer(torch.ones(1)), tmp_path, catalog).table.tolist() == [0, 1, 2]
    with pytest.raises(dg.CheckpointError, match=r"table: shape \(3,\)"):
        round_trip(model, with_buffer(torch.ones(1)), tmp_path)


@pytest.mark.parametrize("trainable_only", [False, True])
def test_a_layer_that_was_frozen_or_unfrozen_since_the_catalog_is_saved(trainable_only, tmp_path):
    model, other = models.frozen(), models.frozen()
    catalog = dg.Catalog.of(model)
    for block, trainable in zip(model.blocks, (True, False), strict=True):
        block.requires_grad_(trainable).gain.data += 1
    round_trip(model, other, tmp_path, catalog, trainable_only=trainable_only)
    assert [block.gain.item() for block in other.blocks] == [2, 2]


def under_another_default_device(folder):
    job, other = Job("fsdp2", scheduled=True).train(2), Job("fsdp2", make=lambda: models.tiny(1), scheduled=True)
    with torch.device("meta"):
        dg.save(job.plan, job.model, folder, job.optimizer, scheduler=job.scheduler)
        dg.load(other.plan, other.model, folder, other.optimizer, scheduler=other.scheduler)
        assert dg.digest(job.plan, job.model, version=2) == dg.digest(job.plan, folder, version=2)
        assert dg.digest(job.plan, job.model, version=1) == dg.digest(job.plan, folder, version=1)
    other.steps = 2
    return models.distance(other.train(1).weights(), job.train(1).weights())


def test_the_default_device_need_not_be_the_cpu(tmp_path):
    assert ranks.run(2, under_another_default_device, tmp_path) == [0, 0]


@pytest.mark.parametrize(
    ("stored", "dtype", "fits"),
    [
        (torch.tensor([1e5]), torch.float16, False),
        (torch.tensor([-65520.0]), torch.float16, False),
        (torch.tensor([65519.0, torch.inf]), torch.float16, True),
        (torch.tensor([1e5]).bfloat16(), torch.float16, False),
        (torch.tensor([1e39], dtype=torch.float64), torch.bfloat16, False),
        (torch.tensor([1e38]), torch.bfloat16, True),
        (torch.tensor([2**31]), torch.int32, False),
        (torch.tensor([200], dtype=torch.uint8), torch.int8, False),
        (torch.tensor([0.5]), torch.int64, False),
        (torch.tensor([0.0, 1.0]), torch.bool, True),
    ],
)
def test_a_value_that_the_models_dtype_cannot_hold_is_an_error_before_any_change(stored, dtype, fits, tmp_path):
    model = with_buffer(torch.zeros(stored.shape, dtype=dtype))
    save_file({"table": stored, "weight": torch.ones(1)}, tmp_path / "model.safetensors")
    if fits:
        dg.load(dg.Catalog.of(model), model, tmp_path)
        assert torch.equal(model.table, stored.to(dtype))
    else:
        with pytest.raises(dg.CheckpointError, match="cannot hold"):
            dg.load(dg.Catalog.of(model), model, tmp_path, check_digests=False)
        assert model.weight == 0.25


def test_a_mask_that_is_infinite_in_the_model_may_be_so_after_loading(tmp_path):
    model = with_buffer(torch.tensor(-1e9))
    assert round_trip(model, with_buffer(torch.tensor(-1e9)).half(), tmp_path).table == -torch.inf


def test_a_permutation_that_version_1_cannot_see_is_caught(tmp_path):
    model = with_buffer(torch.eye(2))
    catalog, flipped = dg.Catalog.of(model), with_buffer(torch.eye(2).flip(0))
    assert dg.digest(catalog, model, version=1) == dg.digest(catalog, flipped, version=1)
    assert dg.digest(catalog, model, version=2) != dg.digest(catalog, flipped, version=2)
    dg.save(catalog, model, tmp_path)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(model.table.numpy().tobytes(), flipped.table.numpy().tobytes()))
    with pytest.raises(dg.CheckpointError, match="do not match the digests"):
        dg.load(catalog, model, tmp_path)


def test_the_digests_version_is_2_unless_1_is_asked_for(tmp_path, cli):
    model = with_buffer(torch.arange(1000.0).view(10, 100))
    catalog = dg.Catalog.of(model)
    dg.save(catalog, model, tmp_path)
    assert dg.digest(catalog, model)["table"] == "5f61e16303dafbc7"  # as docs/digests.md has it
    assert json.loads(cli("digest", tmp_path, "--json")[1])["table"] == "5f61e16303dafbc7"
    assert json.loads(cli("digest", tmp_path, "--json", "--version", 1)[1])["table"] == "58c45d57f1713189"
    with pytest.raises(dg.ConfigError, match="version is one of 1, 2"):
        dg.digest(catalog, model, version=3)


@pytest.mark.parametrize(("saved", "built"), [("nested", "4bit"), ("4bit", "nested")])
def test_a_layer_that_is_quantized_in_another_way_is_refused_even_if_not_strict(saved, built, tmp_path):
    model, other = quantized(saved, 0), quantized(built, 1)
    dg.save(dg.Catalog.of(model), model, tmp_path)
    with pytest.raises(dg.CheckpointError, match=r"not quantized as.*0\.weight\.nested_absmax"):
        dg.load(dg.Catalog.of(other), other, tmp_path, strict=False)


def test_an_8_bit_layer_loads_after_it_has_run(tmp_path):
    model, other, x = quantized("int8", 0), quantized("int8", 1), torch.randn(2, 128)
    other(x)
    assert torch.equal(round_trip(model, other, tmp_path)(x), model(x))


class Choosy(Stateful):
    def set_extra_state(self, state):
        assert state == self.state, "another version"


def test_a_module_that_refuses_its_extra_state_does_so_before_anything_changes(tmp_path):
    model = nn.Sequential(nn.PReLU(init=1.0), Stateful(1), Choosy(1))
    other = nn.Sequential(nn.PReLU(init=2.0), Stateful(2), Choosy(2))
    with pytest.raises(dg.CheckpointError, match=r"Choosy refuses the saved 2\._extra_state.*another version"):
        round_trip(model, other, tmp_path)
    assert (other[0].weight.item(), other[1].state) == (2, 2)


class Terse(nn.PReLU):
    def state_dict(self):
        return {"weight": self.weight.detach()}


def test_a_state_dict_that_takes_no_arguments_is_no_obstacle(tmp_path):
    assert round_trip(Terse(init=1.0), Terse(), tmp_path).weight == 1


def test_a_subclass_in_extra_state_is_not_turned_into_its_parent(tmp_path):
    model = Stateful(torch.ones(1).max(0))
    with pytest.raises(dg.CheckpointError, match="cannot be stored without pickle"):
        dg.save(dg.Catalog.of(model), model, tmp_path)


class Summing(Stateful):
    def get_extra_state(self):
        dist.all_reduce(total := torch.ones(1))
        return total


def with_collective_state(folder):
    return round_trip(Summing(), Summing(), folder).state.item()


def test_extra_state_may_be_collective(tmp_path):
    assert ranks.run(2, with_collective_state, tmp_path) == [2, 2]
