"""Ray's autoscaler with Ray's fake provider, whose nodes are processes on this machine.

`ray.cluster_utils.AutoscalingCluster` sets up the same, but runs `ray stop`, which ends every Ray on the machine.
"""

import json
import time
from pathlib import Path

from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider

MOST_NODES = 3
_IDLE_SECONDS = 8


class GatedProvider(FakeMultiNodeProvider):
    """Its nodes boot only while the file `gate` exists. `events` gets a line for each node that comes or goes."""

    def _note(self, event):
        with Path(self.provider_config["events"]).open("a") as events:
            print(event, file=events)

    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        while not Path(self.provider_config["gate"]).exists():
            time.sleep(0.1)
        for _ in range(count):
            super().create_node_with_resources_and_labels(node_config, tags, 1, resources, labels)
            self._note("added")

    def terminate_node(self, node_id):
        super().terminate_node(node_id)
        self._note("removed")


class Autoscaling:
    """Up to `MOST_NODES` nodes of one CPU, and none at first. `version` is that of the autoscaler, 1 or 2."""

    def __init__(self, version):
        self._version = version

    def write_config(self, folder, address):
        self.gate, self._events = folder / "gate", folder / "events"
        self._events.touch()
        provider = {"type": "external", "module": f"{__name__}.GatedProvider", "gcs_address": address}
        provider |= {"gate": str(self.gate), "events": str(self._events), "head_node_id": FAKE_HEAD_NODE_ID}
        provider |= dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True)
        small = {"resources": {"CPU": 1, "object_store_memory": 100_000_000}, "min_workers": 0}
        types = {"ray.head.default": {"resources": {}, "max_workers": 0}, "small": small | {"max_workers": MOST_NODES}}
        config = {"cluster_name": "test", "provider": provider, "max_workers": MOST_NODES, "upscaling_speed": 10}
        config["available_node_types"] = {name: each | {"node_config": {}} for name, each in types.items()}
        config |= {"head_node_type": "ray.head.default", "idle_timeout_minutes": _IDLE_SECONDS / 60, "auth": {}}
        config |= {"file_mounts": {}, "cluster_synced_files": [], "docker": {}}
        commands = ["initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"]
        config |= {f"{kind}_commands": [] for kind in commands}
        (path := folder / "autoscaling.json").write_text(json.dumps(config))
        return path

    def environment(self):
        """For the head."""
        found = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        found |= {"PYTHONPATH": str(Path(__file__).parents[1]), "RAY_enable_autoscaler_v2": str(self._version - 1)}
        return found | {"RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID}

    def count(self, event):
        return self._events.read_text().split().count(event)
