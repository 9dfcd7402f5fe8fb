"""Task configs, as Kuscia or an older SecretFlow writes them."""

import json
import re


def make_party(name, endpoint, role=""):
    services = [
        {"portName": "spu", "endpoints": [f"spu.{name}.svc"]},
        {"portName": "fed", "endpoints": [endpoint]},
    ]
    return {"name": name, "role": role, "services": services}


def make_documents(parties, self_index, port, settings):
    """`self_index` is the index of this party in `parties`."""
    ports = [{"name": "fed", "port": port, "scope": "Cluster", "protocol": "HTTP"}]
    return {
        "task_input_config": settings,
        "task_cluster_def": {"parties": parties, "selfPartyIdx": self_index, "selfEndpointIdx": 0},
        "allocated_ports": {"ports": [{"name": "spu", "port": 20999}, *ports]},
    }


def format_current_config(documents):
    texts = {
        key: value if isinstance(value, str) else json.dumps(value)
        for key, value in documents.items()
    }
    return json.dumps({"task_id": "task-1", **texts}, indent="\t")


def format_legacy_config(documents):
    """YAML with embedded snake_case JSON, in which zero indexes are omitted."""
    text = "task_id: task-1\n"
    for key, document in documents.items():
        embedded = re.sub(r', "self\w+": 0', "", json.dumps(document))
        embedded = re.sub(
            r"(?<=[a-z])[A-Z](?=\w*\":)", lambda match: "_" + match[0].lower(), embedded
        )
        text += f"{key.replace('task_cluster', 'task_input_cluster')}: '{embedded}'\n"
    return text
