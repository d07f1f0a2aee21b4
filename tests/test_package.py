import subprocess
import sys

import distgroups as dg


def modules_loaded_by(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True, timeout=100).split())


def test_the_whole_interface_imports_no_optional_library():
    loaded = modules_loaded_by("from distgroups import *")
    assert "torch" in loaded
    assert not loaded & {"accelerate", "deepspeed", "lightning", "transformers"}


def test_help_answers_without_torch():
    loaded = modules_loaded_by("import runpy; sys.argv[1:] = ['--help']; runpy.run_module('distgroups')")
    assert "rehearse" in loaded
    assert "torch" not in loaded


def test_explain_answers_without_torch():
    loaded = modules_loaded_by("import runpy; sys.argv[1:] = ['explain', 'lr-zero']; runpy.run_module('distgroups')")
    assert "Remedy:" in loaded
    assert "torch" not in loaded


def test_errors_share_a_base():
    assert all(issubclass(getattr(dg, name), dg.DistgroupsError) for name in dg.__all__ if name.endswith("Error"))
