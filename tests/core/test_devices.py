"""The table of accelerators, against stand-ins for the plug-ins. No vendor's hardware runs here.

Where each row's facts come from:

cuda       torch 2.13.0: cuda/__init__.py, distributed/distributed_c10d.py.
rocm       The same files. HIP's runtime (`Device::init`) reads HIP_VISIBLE_DEVICES, else
           CUDA_VISIBLE_DEVICES, and filters nothing when they are empty.
ascend     Ascend/pytorch 9e73e708a: torch_npu/npu/__init__.py, npu/utils.py and
           _init/registry/{backend,distributed}.py. That CANN needs rising numbers is a report
           by Trinity-RFT's users.
musa       MooreThreads/torch_musa 8b583b3 (2.7.1): torch_musa/__init__.py, core/device.py,
           csrc/distributed/Register.cpp. The interface variable is not in that source.
kunlunxin  torch_xmlir's source was not available. baidu/vLLM-Kunlun 09869ee:
           vllm_kunlun/platforms/kunlun.py, docs/source/tutorials/multi_xpu_DeepSeek-V3.2-*.md.
           The interface variable is from RLinf's KunlunXPUManager.
biren      BIRENSUPA/torch-supa 68fb624: torch_supa/__init__.py, supa/__init__.py,
           contrib/transfer_to_supa.py. The variables are from vllm_supa's SUPAPlatformBase and
           RLinf's BirenSUPAManager, and torch_br is known only from its users.
xpu        torch 2.13.0: xpu/__init__.py. Intel's compute runtime (`parseAffinityMask`) ignores an
           empty mask and numbers out of range, and keeps the devices' own order.
mps, cpu   torch 2.13.0: mps/__init__.py, cpu/__init__.py.
"""

import os
import subprocess
import sys
from types import ModuleType, SimpleNamespace
from unittest.mock import Mock, call, create_autospec

import pytest
import torch
from ray._private import accelerators as ray_managers

from etude.core import devices
from etude.core.devices import ACCELERATORS, Runtime, by_name, choose_device, detect, of_device
from etude.core.errors import InputError

NOSET = "RAY_EXPERIMENTAL_NOSET_"
PLUGINS = [
    ("ascend", "torch_npu", "npu", "hccl"),
    ("musa", "torch_musa", "musa", "mccl"),
    ("kunlunxin", "torch_xmlir", "cuda", "nccl"),
    ("biren", "torch_supa", "supa", "bccl"),
    ("biren", "torch_br", "supa", "bccl"),
]


@pytest.fixture
def attach(monkeypatch):
    """Give torch a device module that has `count` devices."""

    def attach(kind, count):
        module = Mock(["is_available", "device_count", "set_device", "empty_cache", "synchronize"])
        module.is_available.return_value, module.device_count.return_value = count > 0, count
        monkeypatch.setattr(torch, kind, module, raising=False)
        return module

    return attach


@pytest.fixture(autouse=True)
def _on_a_bare_machine(monkeypatch, attach):
    monkeypatch.setattr(devices, "_BROKEN", {})
    monkeypatch.setattr(torch.version, "hip", None)
    for kind in ("cuda", "xpu", "mps"):
        attach(kind, 0)
    for _, plugin, _, _ in PLUGINS:
        monkeypatch.setitem(sys.modules, plugin, None)


@pytest.fixture
def install(monkeypatch, attach):
    def install(plugin, kind, count):
        monkeypatch.setitem(sys.modules, plugin, ModuleType(plugin))
        return attach(kind, count)

    return install


@pytest.fixture
def write_plugin(monkeypatch, tmp_path):
    def write_plugin(plugin, source):
        (tmp_path / f"{plugin}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, plugin)

    return write_plugin


def present():
    return {row.name: row.count() for row in ACCELERATORS[:-1] if row.count()}


def test_a_bare_machine_has_one_cpu_and_no_problems():
    names = ["cuda", "rocm", "ascend", "musa", "kunlunxin", "biren", "xpu", "mps", "cpu"]
    assert [row.name for row in ACCELERATORS] == names
    assert detect() == (by_name("cpu"), 1)
    assert of_device(choose_device("auto")).name == "cpu"
    assert [row.problem() for row in ACCELERATORS] == [None] * len(names)


@pytest.mark.parametrize(
    ("name", "kind", "hip"),
    [("cuda", "cuda", None), ("rocm", "cuda", "7.1"), ("xpu", "xpu", None), ("mps", "mps", None)],
)
def test_torchs_own_devices_are_found(name, kind, hip, attach, monkeypatch):
    attach(kind, 1)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert present() == {name: 1}
    assert choose_device("auto") == choose_device(kind) == torch.device(kind)
    assert choose_device("auto", small=True) == torch.device("cpu")
    row = of_device(torch.device(kind))
    assert row.name == name
    assert row.backend == torch.distributed.Backend.default_device_backend_map[kind]


@pytest.mark.parametrize(("name", "plugin", "kind", "backend"), PLUGINS)
def test_a_plugins_devices_are_found(name, plugin, kind, backend, install):
    install(plugin, kind, 4)
    assert present() == {name: 4}
    row, count = detect()
    assert (row.name, row.kind, row.backend, count) == (name, kind, backend, 4)
    with pytest.raises(InputError, match=f"finds 4 × {kind}, 1 × cpu. Use device=auto"):
        choose_device(f"{kind}:4")


def test_biren_answering_to_cuda_is_not_taken_for_nvidia(install, monkeypatch):
    monkeypatch.setattr(torch, "cuda", install("torch_supa", "supa", 2))
    assert present() == {"biren": 2}


def test_a_plugin_without_devices_leaves_cuda_alone(install, attach):
    install("torch_musa", "musa", 0)
    attach("cuda", 2)
    assert present() == {"cuda": 2}


def test_a_plugin_is_loaded_before_torch_parses_its_device(tmp_path):
    # Naming torch's spare device type can't be undone, so it takes another process.
    (tmp_path / "torch_npu.py").write_text(
        "import torch, types\n"
        "torch.utils.rename_privateuse1_backend('npu')\n"
        "npu = types.SimpleNamespace(is_available=lambda: True, device_count=lambda: 2)\n"
        "torch._register_device_module('npu', npu)\n"
    )
    script = (
        "import sys; from etude.core.devices import choose_device, of_device\n"
        "choose_device('cpu'), choose_device('auto', small=True)\n"
        "print('torch_npu' in sys.modules)\n"
        "print(device := choose_device('npu:1'), of_device(device).name, choose_device('auto'))\n"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["False", "npu:1", "ascend", "npu"], done.stderr


@pytest.mark.parametrize(
    ("kind", "package"),
    [("npu", "torch_npu"), ("musa", "torch_musa"), ("supa", "torch_supa or torch_br")],
)
def test_a_missing_plugin_is_named(kind, package):
    with pytest.raises(InputError, match=f"is not here.* needs the package {package}\\."):
        choose_device(kind)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise OSError('libhccl.so is missing\\nand more')", "libhccl.so is missing"),
        ("import absent_toolkit", "No module named 'absent_toolkit'"),
    ],
)
def test_a_broken_plugin_is_tried_once_and_says_why(source, cause, write_plugin, capsys):
    write_plugin("torch_npu", f"print('tried')\n{source}")
    assert detect() == (by_name("cpu"), 1)
    assert by_name("ascend").problem() == f"torch_npu is installed but failed to load: {cause}"
    with pytest.raises(InputError, match=f"needs the package torch_npu.*{cause}"):
        choose_device("npu")
    assert capsys.readouterr().out == "tried\n"


def test_a_broken_plugin_gives_way_to_what_works(write_plugin, install, attach):
    write_plugin("torch_xmlir", "raise ImportError('no driver')")
    write_plugin("torch_supa", "raise ImportError('no driver')")
    attach("cuda", 2)
    assert present() == {"cuda": 2}
    install("torch_br", "supa", 1)
    assert (by_name("biren").count(), by_name("biren").problem()) == (1, None)


def test_a_driver_that_fails_counts_nothing(install):
    install("torch_musa", "musa", 1).device_count.side_effect = RuntimeError("old driver")
    assert present() == {}
    with pytest.raises(InputError, match=r"torch\.musa failed to count its devices: old driver"):
        choose_device("musa")


def test_wrong_names_are_refused():
    with pytest.raises(InputError, match="Did you mean 'ascend'"):
        by_name("acsend")
    with pytest.raises(InputError, match="not a kind of device"):
        choose_device("tensor")
    with pytest.raises(InputError, match="is not here"):
        choose_device("cpu:first")
    with pytest.raises(InputError, match=r"finds 1 × cpu\. Use device=auto"):
        of_device(torch.device("cuda"))


@pytest.mark.parametrize(
    ("name", "environ", "indices", "value"),
    [
        ("cuda", {}, [2, 0], "2,0"),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "4,5,6"}, [1], "5"),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "6, 4"}, [0, 1], "6,4"),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "GPU-8f,GPU-1a"}, [1], "GPU-1a"),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "4"}, [], ""),
        ("rocm", {"CUDA_VISIBLE_DEVICES": "4,5"}, [1], "5"),
        ("rocm", {"HIP_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "4,5"}, [1], "3"),
        ("rocm", {"ROCR_VISIBLE_DEVICES": "4,5"}, [1], "1"),  # HIP counts within ROCr's list
        ("rocm", {}, [], "-1"),
        ("ascend", {}, [10, 2], "2,10"),
        ("ascend", {}, [], ""),
        ("musa", {"MUSA_VISIBLE_DEVICES": "2,3"}, [1], "3"),
        ("kunlunxin", {"XPU_VISIBLE_DEVICES": "2,3"}, [1], "3"),
        ("biren", {"SUPA_VISIBLE_DEVICES": "2,3"}, [1], "3"),
        ("xpu", {"ZE_AFFINITY_MASK": "3,1"}, [0], "1"),
        ("xpu", {"ZE_AFFINITY_MASK": ""}, [1], "1"),
        ("xpu", {}, [], "999"),
    ],
)
def test_showing_counts_among_the_devices_already_shown(name, environ, indices, value):
    row = by_name(name)
    expected = dict.fromkeys(row.visible, value) | {NOSET + name: "1" for name in row.visible}
    assert expected
    assert row.showing(indices, environ) == expected


@pytest.mark.parametrize(("shown", "index"), [("4,5", 2), ("4,5", -1), ("", 0), ("4,-1,5", 1)])
def test_showing_never_reaches_a_hidden_device(shown, index):
    with pytest.raises(InputError, match="shows too few devices"):
        by_name("cuda").showing([index], {"CUDA_VISIBLE_DEVICES": shown})


@pytest.mark.parametrize("name", ["mps", "cpu"])
def test_some_devices_cannot_be_hidden(name):
    assert by_name(name).showing([0], {}) == by_name(name).showing([], {}) == {}


@pytest.mark.parametrize(
    ("name", "manager"),
    [
        ("cuda", ray_managers.NvidiaGPUAcceleratorManager),
        ("rocm", ray_managers.AMDGPUAcceleratorManager),
        ("ascend", ray_managers.NPUAcceleratorManager),
        ("xpu", ray_managers.IntelGPUAcceleratorManager),
    ],
)
def test_ray_reads_the_same_variable_and_leaves_it_alone(name, manager, monkeypatch):
    row = by_name(name)
    monkeypatch.setattr(os, "environ", {})
    assert row.resource == manager.get_resource_name()
    assert row.visible[0] == manager.get_visible_accelerator_ids_env_var()
    manager.set_current_process_visible_accelerator_ids(["6", "7"])
    os.environ.update(row.showing([1], os.environ))
    manager.set_current_process_visible_accelerator_ids(["0"])
    assert manager.get_current_process_visible_accelerator_ids() == ["7"]


def test_ray_counts_metal_as_a_gpu_without_a_variable():
    manager = ray_managers.AppleGPUAcceleratorManager
    assert by_name("mps").resource == manager.get_resource_name()
    assert (by_name("mps").visible, manager.get_visible_accelerator_ids_env_var()) == ((), None)


def use(device):
    runtime = Runtime(device)
    runtime.select()
    runtime.release()
    runtime.wait()


@pytest.mark.parametrize("kind", ["cuda", "npu", "musa", "supa", "xpu"])
def test_the_runtime_drives_its_own_device(kind, attach):
    module = attach(kind, 2)
    use(SimpleNamespace(type=kind, index=1))
    assert module.mock_calls == [call.set_device(1), call.empty_cache(), call.synchronize(1)]
    module.reset_mock()
    use(SimpleNamespace(type=kind, index=None))
    assert module.mock_calls == [call.empty_cache(), call.synchronize(None)]


@pytest.mark.parametrize(
    ("kind", "calls"), [("mps", [call.empty_cache(), call.synchronize()]), ("cpu", [])]
)
def test_the_runtime_selects_nothing_where_there_is_one_device(kind, calls, monkeypatch):
    module = create_autospec(sys.modules[f"torch.{kind}"])
    monkeypatch.setattr(torch, kind, module)
    use(torch.device(kind, 0))
    assert module.mock_calls == calls
