"""What the chart renders, with no cluster."""

import json
import re
import subprocess

import pytest
import yaml

from tests.deploy.chart import ALL_OPTIONS, CHART, ROOT, WITH_ROUTER, HelmError, page_blocks
from tests.deploy.node import selects
from tests.deploy.router import REQUIREMENTS

INGRESS = {"enabled": True, "host": "llm.example.com", "allowWithoutApiKey": True}


def pod_of(objects, deployment="sfi"):
    return objects[f"Deployment/{deployment}"]["spec"]["template"]


def config_of(objects):
    return yaml.safe_load(objects["ConfigMap/sfi"]["data"]["config.yaml"])


@pytest.mark.parametrize(
    "values", [{}, {"device": "cpu"}, ALL_OPTIONS, WITH_ROUTER], ids=["default", "cpu", "all", "router"]
)
def test_it_passes_the_strict_lint(helm, values):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=values)


def test_the_values_in_the_manual_render(helm):
    examples = [each for each in map(yaml.safe_load, page_blocks("yaml")) if "apiVersion" not in each]
    assert examples
    for values in examples:
        assert helm.render(values) != helm.render({})


def test_its_version_is_the_programs(bin_dir):
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert version in subprocess.run([bin_dir / "sfi", "--version"], capture_output=True, text=True, check=True).stdout
    for file in ("deploy/Dockerfile", "docs/deployment.md"):
        assert set(re.findall(r"sfi:([\d.]+)-c", (ROOT / file).read_text())) == {version}


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"replicas": 2}, "replicas"),
        ({"model": {"name": "x"}}, "name"),
        ({"device": "auto"}, "device"),
        ({"workers": 0}, "workers"),
        ({"keda": {"minReplicas": 0}}, "minReplicas"),
        ({"config": {"grpc-port": 1}}, "config.grpc-port: set the value ports.grpc"),
        ({"config": {"api_key": "secret"}}, "apiKey.existingSecret"),
        ({"extraArgs": ["--tensor-parallel-size=2"]}, "set the value tensorParallelSize"),
        ({"extraArgs": ["--tensor-parallel", 2]}, "set the value tensorParallelSize"),
        ({"extraArgs": ["-dp", 2]}, "set the value workers"),
        ({"extraArgs": ["-tp", 2]}, "set the value tensorParallelSize"),
        ({"resources": {"limits": {"nvidia.com/gpu": 2}}}, "workers x tensorParallelSize"),
        ({"extraArgs": ["--kv-offloading-size", 8]}, "set the value kvOffloadingGiB"),
        ({"resources": {"limits": {"memory": "8 GB"}}}, "8 GB is not an amount of memory"),
        ({"apiKey": {"extraKeys": ["batch"]}}, "needs apiKey.existingSecret"),
        ({"ports": {"grpc": 8000}}, "must differ"),
        ({"sidecars": [{"name": "logs"}]}, "image"),
        ({"initContainers": [{"name": "sfi", "image": "fetch"}]}, "belongs to the server's container"),
        ({"model": {"path": "qwen"}}, "model.volume, which is not set"),
        ({"model": {"revision": "v1", "volume": {"emptyDir": {}}}}, "model.revision is for a download"),
        ({"router": {"enabled": True}, "tls": {"existingSecret": "certificate"}}, "leave out tls.existingSecret"),
        ({"router": {"sessionHeaders": ["--policy"]}}, "sessionHeaders"),
        ({"router": {"image": {"tag": ""}}}, "tag"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
        ({"ingress": INGRESS | {"host": "https://llm.example.com"}}, "host"),
        ({"ingress": INGRESS | {"allowWithoutApiKey": False}}, "would publish a server without a key"),
        ({"ingress": INGRESS, "router": {"enabled": True}, "config": {"root_path": "/llm"}}, "takes no prefix"),
        ({"keda": {"enabled": True}}, "keda.prometheusAddress"),
        ({"keda": ALL_OPTIONS["keda"] | {"minReplicas": 5}}, "above keda.maxReplicas"),
        ({"inferencePool": {"enabled": True}}, "endpointPicker.name"),
        ({"prometheusRule": {"enabled": True, "disabled": ["SfiTypo"]}}, "no alert SfiTypo"),
        ({"prometheusRule": {"enabled": True, "thresholds": {"SfiDown": 1}}}, "no alert SfiDown with a threshold"),
    ],
    ids=json.dumps,
)
def test_a_mistake_is_refused_by_name(helm, values, words):
    with pytest.raises(HelmError, match=re.escape(words)):
        helm.render(values)


@pytest.mark.parametrize(("values", "gpus"), [({}, 1), (ALL_OPTIONS, 8), ({"device": "cpu", "workers": 2}, None)])
def test_a_pod_has_a_gpu_for_each_rank_of_each_worker(helm, values, gpus):
    objects = helm.render(values)
    spec, config = pod_of(objects)["spec"], config_of(objects)
    assert spec["containers"][0]["resources"].get("limits", {}).get("nvidia.com/gpu") == gpus
    assert any(each["key"] == "nvidia.com/gpu" for each in spec.get("tolerations", [])) == bool(gpus)
    assert gpus == (config["workers"] * config["tensor_parallel_size"] if config["device"] == "cuda" else None)


@pytest.mark.parametrize(
    ("values", "size", "memory"),
    [
        ({}, 32, {"requests": "40960Mi"}),
        ({"workers": 2, "resources": {"limits": {"memory": "9.5G"}}}, 32, {"requests": "73728Mi", "limits": "74596Mi"}),
        (
            {"resources": {"requests": None, "limits": {"memory": 1 << 33}}},
            32,
            {"requests": "40960Mi", "limits": "40960Mi"},
        ),
        ({"resources": None, "kvOffloadingGiB": 1}, 1, {"requests": "1024Mi"}),
        ({"kvOffloadingGiB": 0}, 0, {"requests": "8Gi"}),
        ({"device": "cpu"}, None, {"requests": "8Gi"}),
    ],
)
def test_a_pod_asks_for_the_memory_of_its_host_tiers(helm, values, size, memory):
    objects = helm.render(values)
    resources = pod_of(objects)["spec"]["containers"][0]["resources"]
    assert config_of(objects).get("kv_offloading_size") == size
    assert {kind: each["memory"] for kind, each in resources.items() if "memory" in each} == memory


@pytest.mark.parametrize(("values", "host", "pre_stop"), [({}, "0.0.0.0", 15), (ALL_OPTIONS, "::", 0)])
def test_the_pod_and_the_server_agree_on_ports_and_time(helm, values, host, pre_stop):
    objects = helm.render(values)
    spec, config = pod_of(objects)["spec"], config_of(objects)
    ports = {port["name"]: port["containerPort"] for port in spec["containers"][0]["ports"]}
    assert (config["host"], ports) == (host, {"http": config["port"], "grpc": config["grpc_port"]})
    hook = {"preStop": {"exec": {"command": ["sleep", str(pre_stop)]}}} if pre_stop else None
    assert spec["containers"][0].get("lifecycle") == hook
    assert spec["terminationGracePeriodSeconds"] > pre_stop + config["shutdown_timeout"]


def test_further_containers_get_the_security_context_unless_they_have_their_own(helm):
    spec = pod_of(helm.render(ALL_OPTIONS))["spec"]
    server, *sidecars = spec["containers"]
    assert server["name"] == "sfi"  # kubectl's logs and exec take the first
    assert sidecars == ALL_OPTIONS["sidecars"]
    default = {"securityContext": server["securityContext"]}
    assert spec["initContainers"] == [each | default for each in ALL_OPTIONS["initContainers"]]


def test_large_numbers_keep_their_digits(helm):
    objects = helm.render(ALL_OPTIONS)
    assert "max_model_len: 1000000\n" in objects["ConfigMap/sfi"]["data"]["config.yaml"]
    assert pod_of(objects)["spec"]["containers"][0]["args"][-1] == "1000000"


def test_only_what_reaches_the_server_rolls_the_pods(helm):
    pod = pod_of(helm.render({}))
    assert pod_of(helm.render({"replicaCount": 3, "prometheusRule": {"enabled": True}})) == pod
    assert pod_of(helm.render({"router": {"enabled": True}})) == pod
    assert pod_of(helm.render({"config": {"policy": "exact"}})) != pod
    assert pod_of(helm.render({"model": {"revision": "v2"}})) != pod


def test_each_selector_finds_the_servers_of_its_own_release_and_no_other_pod(helm):
    objects = helm.render(ALL_OPTIONS)
    strangers = [objects["Pod/sfi-test"], helm.render(ALL_OPTIONS, "other")["Deployment/other-sfi"]["spec"]["template"]]
    for name in ("Service/sfi", "Service/sfi-headless", "PodDisruptionBudget/sfi", "InferencePool/sfi"):
        selector = objects[name]["spec"]["selector"]
        found = [selects(selector.get("matchLabels", selector), pod) for pod in (pod_of(objects), *strangers)]
        assert found == [True, False, False], name


def test_the_network_policy_lets_in_only_the_named_peers_and_the_test(helm):
    objects = helm.render(ALL_OPTIONS)
    policy = objects["NetworkPolicy/sfi"]["spec"]
    assert selects(policy["podSelector"]["matchLabels"], pod_of(objects))
    peers = {rule["ports"][0]["port"]: rule["from"] for rule in policy["ingress"]}
    (test,) = peers[9443]
    assert peers[8443] == [*ALL_OPTIONS["networkPolicy"]["httpFrom"], test]
    labels = test["podSelector"]["matchLabels"]
    assert selects(labels, objects["Pod/sfi-test"]) and not selects(labels, pod_of(objects))


def test_the_router_has_the_servers_http_peers_and_is_one_itself(helm):
    objects = helm.render(WITH_ROUTER)
    router = pod_of(objects, "sfi-router")
    policy = objects["NetworkPolicy/sfi-router"]["spec"]
    for selector in (policy["podSelector"]["matchLabels"], objects["Service/sfi-router"]["spec"]["selector"]):
        assert selects(selector, router) and not selects(selector, pod_of(objects))
    assert not selects(objects["Service/sfi"]["spec"]["selector"], router)

    peers = {rule["ports"][0]["port"]: rule["from"] for rule in objects["NetworkPolicy/sfi"]["spec"]["ingress"]}
    *clients, last = peers[8443]
    assert selects(last["podSelector"]["matchLabels"], router) and last not in peers[9443]
    assert policy["ingress"] == [{"ports": [{"port": 8443, "protocol": "TCP"}], "from": clients}]


def test_the_routers_image_is_the_version_that_is_tested(helm):
    (container,) = pod_of(helm.render({"router": {"enabled": True}}), "sfi-router")["spec"]["containers"]
    assert f"smg=={container['image'].split(':')[1]}" in REQUIREMENTS.read_text().splitlines()


def ingress_routes(objects):
    (rule,) = objects["Ingress/sfi"]["spec"]["rules"]
    return {each["path"]: each["backend"]["service"]["name"] for each in rule["http"]["paths"]}


def test_the_ingress_leads_to_the_router_but_not_to_its_own_routes(helm):
    routes = ingress_routes(helm.render(WITH_ROUTER))
    assert set(routes.values()) == {"sfi-router"}
    assert "/v1/messages" in routes and not any("/v1/tokenizers".startswith(path) for path in routes)


def test_the_ingress_follows_the_root_path(helm):
    routes = ingress_routes(helm.render({"ingress": INGRESS, "config": {"root-path": "/llm/"}}))
    assert routes == dict.fromkeys(["/llm/v1", "/llm/tokenize", "/llm/detokenize"], "sfi")


def test_the_ingress_follows_tls_and_the_users_annotations_win(helm):
    annotations = helm.render(ALL_OPTIONS)["Ingress/sfi"]["metadata"]["annotations"]
    assert annotations["nginx.ingress.kubernetes.io/backend-protocol"] == "HTTPS"
    assert annotations.items() > ALL_OPTIONS["ingress"]["annotations"].items()


def test_without_grpc_nothing_leads_to_its_port(helm):
    objects = helm.render({"grpc": {"enabled": False}, "networkPolicy": {"enabled": True}})
    assert config_of(objects)["enable_grpc"] is False
    del objects["ConfigMap/sfi"]
    assert not re.search("grpc|50051", json.dumps(objects), re.IGNORECASE)


def test_each_pod_is_scraped_once(helm):
    objects = helm.render(ALL_OPTIONS)
    monitor = objects["ServiceMonitor/sfi"]["spec"]
    services = [name for name in objects if name.startswith("Service/")]
    assert [name for name in services if selects(monitor["selector"]["matchLabels"], objects[name])] == ["Service/sfi"]
    assert [(each["port"], each["scheme"]) for each in monitor["endpoints"]] == [("http", "https")]


def test_keda_alone_decides_the_replicas(helm):
    assert helm.render({"replicaCount": 3})["Deployment/sfi"]["spec"]["replicas"] == 3
    objects = helm.render(ALL_OPTIONS)
    assert "replicas" not in objects["Deployment/sfi"]["spec"]
    scaler = objects["ScaledObject/sfi"]["spec"]
    assert scaler["scaleTargetRef"] == {"name": "sfi"}
    assert all(isinstance(value, str) for trigger in scaler["triggers"] for value in trigger["metadata"].values())


def test_alerts_can_be_tuned(helm):
    settings = {"enabled": True, "thresholds": {"SfiSlowFirstToken": 2.5}, "disabled": ["SfiDown"]}
    (group,) = helm.render({"prometheusRule": settings, "metricsSelector": 'app="x"'})["PrometheusRule/sfi"]["spec"][
        "groups"
    ]
    rules = {rule["alert"]: rule["expr"] for rule in group["rules"]}
    assert "SfiDown" not in rules
    assert rules["SfiSlowFirstToken"].endswith('_bucket{app="x"}[5m]))) > 2.5')
    assert not any("job=" in expression for expression in rules.values())
