"""The manifest that the project ships, read by the parts that run without Kubernetes."""

import shlex
from pathlib import Path

import pytest
import yaml

MANIFEST = Path(__file__).parents[3] / "deploy" / "kuberay.yaml"


@pytest.mark.slow
@pytest.mark.ray
def test_the_entrypoint_is_a_valid_sweep_and_rays_autoscaler_can_give_it_its_workers(lab):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    spec = yaml.safe_load(MANIFEST.read_text())["spec"]
    program, command, _, *overrides = shlex.split(spec["entrypoint"])
    assert (program, command) == ("episweep", "run")
    lab.command("plan", lab.talk, "model=scripted/echo", *overrides)
    given, cluster = dict(each.split("=") for each in overrides), spec["rayClusterSpec"]
    [mount] = cluster["headGroupSpec"]["template"]["spec"]["containers"][0]["volumeMounts"]
    assert Path(given["out"]).is_relative_to(mount["mountPath"])

    config = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "sweep", "namespace": "a"}, "spec": cluster})
    groups = config["available_node_types"].values()
    assert sum(group["resources"]["CPU"] * group["max_workers"] for group in groups) == int(given["engine.workers"])
