"""What a Ray cluster has free, and whether more is on its way. Ray's public interface tells neither."""

import json
from importlib import import_module


def free_resources() -> dict[str, dict[str, float]]:
    """By node. What other jobs hold is left out."""
    if _is_client():
        return {node["NodeID"]: node["Resources"] for node in import_module("ray").nodes()}
    return dict(import_module("ray._private.state").available_resources_per_node())


def is_adding_nodes() -> bool:
    """Whether an autoscaler has asked its provider for a node that has not joined yet. This reads as `ray status` does.

    Nothing marks a cluster as one that can grow: a cluster of fixed size has an autoscaler too, which never acts.
    """
    if _is_client():
        return False
    store = import_module("ray.experimental.internal_kv")
    if import_module("ray.autoscaler.v2.utils").is_autoscaler_v2():
        status = import_module("ray.autoscaler.v2.sdk").get_cluster_status(store.internal_kv_get_gcs_client().address)
        return bool(status.pending_launches or status.pending_nodes or status.failed_launches)
    key = import_module("ray._private.ray_constants").DEBUG_AUTOSCALING_STATUS
    report = json.loads(store._internal_kv_get(key) or "{}").get("autoscaler_report", {})
    launches = report.get("node_availability_summary", {}).get("node_availabilities")
    return bool(report.get("pending_launches") or report.get("pending_nodes") or _has_failed(launches or {}))


def _is_client() -> bool:
    """A driver that has connected through `ray://` can see no more than the nodes."""
    return bool(import_module("ray.util.client").ray.is_connected())


def _has_failed(launches: dict[str, dict[str, bool]]) -> bool:
    """A provider that has no machine to give is asked again."""
    return any(not launch["is_available"] for launch in launches.values())
