import json
import shlex

import pytest
import torch
import transformers
import yaml
from safetensors.torch import save_file

import distgroups as dg
from tests.support import models

RECIPE = "configs/recipes/finetuning.yaml"


@pytest.fixture(scope="module")
def llama_405b(tmp_path_factory):
    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128, "num_key_value_heads": 8}
    folder = tmp_path_factory.mktemp("llama")
    transformers.LlamaConfig(vocab_size=128256, num_hidden_layers=126, **sizes).save_pretrained(folder)
    return folder


@pytest.fixture
def small(tmp_path):
    models.llama().config.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["inspect"], "model.layers.{0..125}.mlp.up_proj "),
        (["plan", "--recipe", RECIPE], "lr from: layer_decay(0.9, min_scale=0.05)"),
    ],
)
def test_a_405b_model_fits_one_screen(cli, llama_405b, args, said):
    status, text = cli(*args, llama_405b)
    assert status == 0
    assert "405.9B elements" in text
    assert said in text
    assert len(text.splitlines()) <= 24
    assert max(map(len, text.splitlines())) <= 80


def test_json_and_explain(cli, small):
    catalog = dg.Catalog.of(models.llama())
    assert dg.Catalog.from_json(cli("inspect", small, "--json")[1]) == catalog
    assert "Ties: model.embed_tokens.weight = lm_head.weight" in cli("inspect", small)[1]
    planned = json.loads(cli("plan", small, "--recipe", RECIPE, "--json")[1])
    assert planned["fingerprint"] == dg.Plan.from_file(catalog, RECIPE).fingerprint()
    explain = ("plan", small, "--recipe", RECIPE, "--explain")
    assert "set to 0 by no_decay()" in cli(*explain, "model.norm.weight")[1]
    assert json.loads(cli(*explain, "model.norm.weight", "--json")[1])["sources"]["weight_decay"] == ["no_decay()"]
    assert cli(*explain, "lm_hed.weight")[0] == 2


def bracketed():
    return torch.nn.ModuleDict({"[bold]x[/red]": torch.nn.Linear(2, 2)}), None, None


def test_a_users_text_is_not_read_as_markup(cli):
    assert "[bold]x[/red].bias" in cli("inspect", f"{__name__}:bracketed")[1]


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["inspect", "./no/such/folder"], "MODEL is a model id"),
        (["inspect", "no_such_module:f"], "No module named"),
        (["inspect", "tests.support.models:tiny"], "must return (model, make_batch, loss)"),
        (["rehearse", "--backend", "zero4"], "Did you mean"),
        (["rehearse", "--backend", "hsdp"], "--ranks 4"),
        (["rehearse", "--recipe", "nothing.yaml"], "Cannot read nothing.yaml"),
        (["rehearse", "--ranks", "1"], "--ranks"),
        (["check", "pyproject.toml"], "Cannot read pyproject.toml"),
        (["digest", "nothing"], "is missing"),
    ],
)
def test_bad_input_exits_with_2_and_the_cause(cli, args, said):
    status, text = cli(*args)
    assert status == 2
    assert said in text
    assert "Traceback" not in text


def reads_a_value():
    return torch.nn.Linear(int(torch.tensor(2).item()), 3), None, None


@pytest.mark.filterwarnings("always")
def test_a_model_that_cannot_be_built_on_meta_is_built_in_memory(cli):
    status, text = cli("inspect", f"{__name__}:reads_a_value")
    assert status == 0
    assert "built in memory" in text


def test_a_mistyped_transformers_config_is_bad_input(cli, small):
    (small / "config.json").write_text(
        (small / "config.json").read_text().replace('"hidden_size": 16', '"hidden_size": "16"')
    )
    assert cli("inspect", small)[0] == cli("rehearse", small)[0] == 2


def test_a_model_with_its_own_code_is_not_run(cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}))
    (tmp_path / "mine.py").write_text("raise SystemExit(9)")
    assert cli("inspect", tmp_path)[0] == 2


def test_config_writes_once_and_what_it_writes_passes_check(cli, small, tmp_path):
    folder = tmp_path / "it's: #here"
    args = ("config", small, "--backend", "zero3", "--ranks", 8, "--nodes", 2, "-o", folder)
    status, text = cli(*args)
    assert status == 0
    assert "Activations are not counted" in text
    assert "zero3 *" in text
    (command,) = (line for line in text.splitlines() if "accelerate launch" in line)
    assert shlex.split(command)[2] == f"--config_file={folder}/accelerate.yaml"
    written = yaml.safe_load((folder / "accelerate.yaml").read_text())["deepspeed_config"]["deepspeed_config_file"]
    assert cli("check", written, "--model", small, "--recipe", RECIPE) == (0, "No findings.\n")
    (folder / "deepspeed.json").write_text('{"zero_optimisation": {}}')
    assert cli(*args)[0] == 2
    status, text = cli("check", written, "--json")
    assert (status, json.loads(text)["findings"][0]["code"]) == (1, "config-unknown-key")
    assert cli(*args, "--overwrite")[0] == cli("check", written)[0] == 0
    assert cli(*args)[0] == 0  # nothing is lost if the files are the same


def test_digest_and_diff(cli, tmp_path):
    model = models.tiny()
    catalog = dg.Catalog.of(model)
    a, b, untied = tmp_path / "a", tmp_path / "b.safetensors", tmp_path / "untied"
    dg.save(catalog, model, a, max_file_bytes=2000)
    assert json.loads(cli("digest", a, "--version", 2, "--json")[1]) == dg.digest(catalog, model, version=2)

    values = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for stored in (values, {name: tensor for name, tensor in values.items() if name != "embed.weight"}):
        save_file(stored, b)
        assert cli("diff", a, b)[0] == cli("diff", b, a)[0] == 0
    other = models.tiny(tied=False)
    other.load_state_dict(values)
    dg.save(dg.Catalog.of(other), other, untied)
    assert cli("diff", a, untied) == (1, "embed.weight = head.weight: tied only in the first\n")

    values["new"], values["norm.weight"] = values.pop("temperature"), torch.ones(3)
    values["norm.bias"][4] = 0.25
    save_file(values, b)
    status, text = cli("diff", a, b, "--json")
    assert status == 1
    assert {(one["name"], one["what"], one["largest"]) for one in json.loads(text)["differences"]} == {
        ("temperature", "only in the first", None),
        ("new", "only in the second", None),
        ("norm.weight", "shape (10,) against (3,)", None),
        ("norm.bias", "values differ", 0.25),
    }
    shard = next(a.glob("model-*"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x01")
    assert cli("digest", a)[0] == 1
