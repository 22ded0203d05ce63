"""The files in `cluster/`, none of which a test can take to a cloud."""

import gzip
import json
import re
import tomllib
from importlib.metadata import version
from pathlib import Path
from zipfile import ZipFile

import jsonschema
import kubernetes_validate
import pytest
import yaml
from packaging.requirements import Requirement
from ray._private.runtime_env.packaging import create_package
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.autoscaler.tags import TAG_RAY_CLUSTER_NAME

from keblm_ray.cluster.nodes import max_worker_nodes
from tests.cluster.machines import ROOT

CRD = ROOT / "data/kuberay/ray.io_rayjobs.yaml.gz"
NAMES = ["aws", "gcp", "local", "rayjob"]


def load(name):
    return yaml.safe_load((ROOT / f"cluster/{name}.yaml").read_text())


def autoscaling_config(name):
    if name == "local":  # Ray has no defaults for this provider, so the file is complete.
        return load(name)
    if name != "rayjob":
        return prepare_config(load(name))
    spec = load(name)["spec"]["rayClusterSpec"]
    cluster = {"metadata": {"name": "keblm", "namespace": "default"}, "spec": spec}
    return _derive_autoscaling_config_from_ray_cr(cluster)


@pytest.mark.parametrize("name", NAMES)
def test_ray_accepts_it_and_each_kind_of_node_has_one_job(name):
    config = autoscaling_config(name)
    validate_config(config)
    types = config["available_node_types"]
    assert not any(types[config["head_node_type"]]["resources"].get(k) for k in ("CPU", "GPU"))
    assert types["data"]["min_workers"] == 1
    assert (types["gpu"]["min_workers"], types["gpu"]["resources"]["CPU"]) == (0, 0)
    nodes = max_worker_nodes(config)
    assert sum(node.get("GPU", 0) for node in nodes) == (4 if name == "local" else 8)
    assert len(nodes) == config["max_workers"]


@pytest.mark.parametrize("name", ["aws", "gcp"])
def test_a_cloud_has_spot_gpus_a_token_and_no_open_dashboard(name):
    config = autoscaling_config(name)
    assert "spot" in str(config["available_node_types"]["gpu"]["node_config"]).lower()
    assert config["auth_mode"] == "token"
    commands = " ".join(config["head_start_ray_commands"])
    assert re.findall(r"--dashboard-host=(\S+)", commands) == ["127.0.0.1"]
    assert "pip install" not in str(config)


def test_the_rayjob_has_valid_pods_a_token_and_no_open_dashboard():
    cluster = load("rayjob")["spec"]["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    templates = [x["template"] for x in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]
    for template in (*templates, load("rayjob")["spec"]["submitterPodTemplate"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "x"}, **template}
        kubernetes_validate.validate(pod, "1.31", strict=True)
        assert template["spec"]["imagePullSecrets"]


@pytest.mark.skipif(not CRD.exists(), reason="It needs KubeRay's config/crd/bases/, gzipped.")
def test_the_rayjob_fits_kuberays_definition():
    def closed(schema):
        """Kubernetes would drop a key that it does not know."""
        if not isinstance(schema, dict):
            return schema
        extra = {"additionalProperties": False} if "properties" in schema else {}
        return extra | {key: closed(each) for key, each in schema.items()}

    versions = yaml.load(gzip.decompress(CRD.read_bytes()), yaml.CSafeLoader)["spec"]["versions"]
    [schema] = [each["schema"]["openAPIV3Schema"] for each in versions if each["name"] == "v1"]
    spec, schema = load("rayjob")["spec"], closed(schema["properties"]["spec"])
    jsonschema.validate(spec, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(spec | {"backofLimit": 0}, schema)


def test_the_head_on_aws_may_pass_the_workers_role_and_acts_only_on_its_cluster():
    config, policy = load("aws"), json.loads((ROOT / "cluster/iam/aws-head.json").read_text())
    profiles = {
        name: each["node_config"]["IamInstanceProfile"]["Name"]
        for name, each in config["available_node_types"].items()
    }
    made = re.search("for role in (.*);", (ROOT / "cluster/iam/aws.sh").read_text())[1]
    assert set(made.split()) == set(profiles.values())
    [passing] = [each for each in policy["Statement"] if "iam:PassRole" in each["Action"]]
    assert {x.rpartition("/")[2] for x in passing["Resource"]} == {
        profiles["data"],
        profiles["gpu"],
    }
    [ending] = [each for each in policy["Statement"] if "ec2:TerminateInstances" in each["Action"]]
    tag = {f"aws:ResourceTag/{TAG_RAY_CLUSTER_NAME}": config["cluster_name"]}
    assert ending["Condition"] == {"StringEquals": tag}


def test_versions_agree_with_the_package():
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    files = [*filter(Path.is_file, (ROOT / "cluster").iterdir()), ROOT / "docs/cluster.md"]
    text = "\n".join(file.read_text() for file in files)
    assert set(re.findall(r"/keblm-ray:(\S+)", text)) == {ours}
    rays = re.findall(r"(?:rayproject/ray:|rayVersion: )([\d.]+)", text)
    assert rays == [version("ray")] * 2


def test_the_oldest_torch_is_that_of_colab_and_of_nvidias_images():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    [torch] = [each.specifier for each in map(Requirement, needs) if each.name == "torch"]
    admitted = ["2.11.0+cu128", "2.11.0a0+eb65b36.nv26.2", "2.13.0a0+git1a2b3c4", version("torch")]
    assert list(torch.filter([*admitted, "2.10.0", "2.14.0a0", "2.14.0"])) == admitted
    assert '"torch==2.11.*"' in (ROOT / "Makefile").read_text()


def test_the_image_copies_what_exists_and_is_not_ignored():
    dockerfile = (ROOT / "cluster/Dockerfile").read_text()
    copied = " ".join(re.findall(r"^COPY \S+ (.*) \S+$", dockerfile, re.MULTILINE)).split()
    kept = re.findall(r"^!(.*)", (ROOT / "cluster/Dockerfile.dockerignore").read_text(), re.M)
    assert copied == kept
    assert all((ROOT / name).exists() for name in copied)


def test_the_limit_on_all_nodes_leaves_one_for_ray_data():
    types = {
        "head": {"resources": {}},
        "c": {"resources": {"CPU": 4}},
        "g": {"resources": {"GPU": 1}},
    }
    config = {"max_workers": 3, "head_node_type": "head", "available_node_types": types}
    assert max_worker_nodes(config) == [{"CPU": 4}, {"GPU": 1}, {"GPU": 1}]
    types["head"]["resources"]["CPU"] = 1
    assert max_worker_nodes(config) == [{"GPU": 1}] * 3


def test_a_job_uploads_code_and_recipes_but_no_data_or_results(tmp_path):
    kept = ["jobs/paper.yaml", "keblm_ray/data/stream.py"]
    for name in (*kept, "data/umls/MRREL.RRF", "runs/demo/model/manifest.json"):
        (tmp_path / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "checkout" / name).write_text("x")
    excludes = yaml.safe_load((ROOT / "jobs/runtime-env.yaml").read_text())["excludes"]
    package = tmp_path / "package.zip"
    create_package(str(tmp_path / "checkout"), package, include_gitignore=False, excludes=excludes)
    with ZipFile(package) as uploaded:
        assert sorted(name for name in uploaded.namelist() if not name.endswith("/")) == kept
