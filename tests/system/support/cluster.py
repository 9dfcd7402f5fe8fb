"""A real Kubernetes control plane on loopback, with a mock kubelet."""

import base64
import json
import secrets
import shutil

from .containers import create_volume
from .processes import wait_until

SERVER = "https://127.0.0.1:6443"
ETCD = "http://127.0.0.1:2379"
NAMESPACE = "learning"


class Cluster:
    """NAMESPACE enforces the restricted profile. The control plane binds fixed ports, so it needs a
    private network namespace."""

    def __init__(self, processes, directory):
        self._processes = processes
        self._directory = directory
        self.env = {"KUBECONFIG": directory / "kubeconfig", "HOME": directory}
        token = secrets.token_hex()
        (directory / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        self._write_kubeconfig(token)
        processes.run("openssl", "genrsa", "-out", directory / "accounts.key", 2048)
        processes.start(
            "etcd",
            f"--data-dir={directory}/etcd",
            f"--listen-client-urls={ETCD}",
            f"--advertise-client-urls={ETCD}",
            "--listen-peer-urls=http://127.0.0.1:2380",
        )
        processes.start(
            "kube-apiserver",
            f"--etcd-servers={ETCD}",
            f"--cert-dir={directory}",
            f"--token-auth-file={directory}/tokens.csv",
            f"--service-account-key-file={directory}/accounts.key",
            f"--service-account-signing-key-file={directory}/accounts.key",
            f"--service-account-issuer={SERVER}",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--authorization-mode=RBAC",
        )
        wait_until(
            lambda: self.kubectl("get", "--raw=/readyz", code=None).stdout == "ok", "the API", 240
        )
        processes.start(
            "kube-controller-manager",
            f"--kubeconfig={directory}/kubeconfig",
            "--controllers=serviceaccount,statefulset",
            "--leader-elect=false",
            "--secure-port=0",
        )
        self.kubectl("create", "namespace", NAMESPACE)
        profile = "pod-security.kubernetes.io/enforce=restricted"
        self.kubectl("label", "namespace", NAMESPACE, profile)

    def _write_kubeconfig(self, token):
        cluster = {"server": SERVER, "certificate-authority": "apiserver.crt"}
        context = {"cluster": "test", "user": "test", "namespace": NAMESPACE}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
        }
        self.env["KUBECONFIG"].write_text(json.dumps(config))

    def kubectl(self, *arguments, **options):
        return self._processes.run("kubectl", *arguments, env=self.env, **options)

    def helm(self, *arguments, **options):
        return self._processes.run("helm", *arguments, env=self.env, **options)

    def get(self, kind, name):
        """Waits until the object exists, and returns it."""
        options = ["--output=json", "--ignore-not-found"]
        return json.loads(
            wait_until(lambda: self.kubectl("get", kind, name, *options).stdout, name)
        )

    def run_pod(self, name, image, services=None):
        """Creates the pod's volumes and runs its containers in order, as a kubelet does. `services`
        maps each address in the pod's environment to a loopback address."""
        pod = self.get("pod", name)["spec"]
        group = pod["securityContext"]["fsGroup"]
        directories = {
            volume["name"]: self._create_pod_volume(name, volume, group)
            for volume in pod["volumes"]
        }

        def start_container(container):
            volumes = {m["mountPath"]: directories[m["name"]] for m in container["volumeMounts"]}
            env = {
                variable["name"]: services.get(variable["value"], variable["value"])
                for variable in container.get("env", [])
            }
            return image.start(
                container.get("args"), command=container.get("command"), volumes=volumes, env=env
            )

        for container in pod["initContainers"]:
            start_container(container).wait()
        (container,) = pod["containers"]
        return start_container(container)

    def _create_pod_volume(self, pod, volume, group):
        if claim := volume.get("persistentVolumeClaim"):
            directory = self._directory / self.get("pvc", claim["claimName"])["metadata"]["name"]
            return directory if directory.exists() else create_volume(directory)
        if source := volume.get("secret"):
            data = self.get("secret", source["secretName"])["data"]
            items = source.get("items", [{"key": key, "path": key} for key in data])
            files = {item["path"]: base64.b64decode(data[item["key"]]) for item in items}
        else:
            source = volume["configMap"]
            data = self.get("configmap", source["name"])["data"]
            files = {key: text.encode() for key, text in data.items()}
        directory = self._directory / f"{pod}-{volume['name']}"
        directory.mkdir(exist_ok=True)
        for name, content in files.items():
            (directory / name).write_bytes(content)
            (directory / name).chmod(source["defaultMode"])
            shutil.chown(directory / name, group=group)
        return directory
