"""A real API server judges the manifests, and the real image runs what they render."""

import json
import subprocess

import pytest
import trustme
import yaml
from containers import ROOT, run
from daemons import eventually

from benchmarks import sizing
from maskd.bench import corpus
from maskd.cli.main import make_parser
from maskd.cli.serve import read_settings
from maskd_client.engines._serving.options import Options, read_size

pytestmark = pytest.mark.deploy

CHART = ROOT / "deploy/chart"
ENGINE = "engine.enabled=true,engine.model=m,engine.image.repository=e,engine.image.tag=v1"
SOURCES = sorted([*CHART.glob("examples/*.yaml"), *ROOT.glob("deploy/sidecar/*.yaml")])
# The Prometheus operator's own definitions are not at hand, so these take any spec.
DEFINITION = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: PLURAL.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {plural: PLURAL, kind: KIND}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


def helm(*flags, **options):
    return run("helm", "template", "maskd", CHART, "--kube-version=1.34.0", *flags, **options)


def rendered(source):
    return helm("--values", source) if CHART in source.parents else source.read_text()


def by_kind(manifest):
    return {each["kind"]: each for each in yaml.safe_load_all(manifest) if each}


@pytest.fixture(scope="module")
def apply(tmp_path_factory):
    """A dry run against an API server on the loopback of a network namespace of its own."""
    folder = tmp_path_factory.mktemp("cluster")
    trustme.CA().private_key_pem.write_to_path(folder / "key")
    (folder / "tokens").write_text("secret,admin,1,system:masters\n")
    script = """ip link set lo up
    etcd --data-dir=etcd --unsafe-no-fsync &
    kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certs --token-auth-file=tokens \
      --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none \
      --service-account-key-file=key --service-account-signing-key-file=key \
      --service-account-issuer=test --disable-admission-plugins=ServiceAccount"""
    command = ["unshare", "--net", "--pid", "--kill-child", "sh", "-ec", script]
    with open(folder / "log", "w") as log:
        cluster = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    kubectl = [
        "nsenter",
        f"--net=/proc/{cluster.pid}/ns/net",
        "kubectl",
        f"--cache-dir={folder}/cache",
    ]
    kubectl += ["--server=https://127.0.0.1:6443", "--token=secret", "--insecure-skip-tls-verify"]

    def is_up():
        assert cluster.poll() is None, (folder / "log").read_text()[-3000:]
        return (
            subprocess.run(
                [*kubectl, "get", "namespace", "default"], capture_output=True
            ).returncode
            == 0
        )

    try:
        eventually(lambda: (folder / "certs").exists(), 60)
        eventually(is_up, 120)
        run(*kubectl, "label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
        for kind in ("PodMonitor", "PrometheusRule"):
            definition = DEFINITION.replace("KIND", kind).replace("PLURAL", f"{kind.lower()}s")
            run(*kubectl, "apply", "--filename=-", input=definition)
        run(*kubectl, "wait", "--for=condition=established", "crd", "--all")
        flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-"]
        yield lambda manifest: run(*kubectl, "apply", *flags, input=manifest)
    finally:
        cluster.kill()
        cluster.wait()


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.name)
def test_the_api_server_accepts_it_as_restricted(apply, source):
    manifest = rendered(source)
    assert apply(manifest).count("created") == len(list(filter(None, yaml.safe_load_all(manifest))))
    with pytest.raises(AssertionError, match="violate PodSecurity"):
        apply(manifest.replace("allowPrivilegeEscalation: false", "allowPrivilegeEscalation: true"))


@pytest.mark.parametrize("source", sorted(ROOT.glob("deploy/sidecar/*.yaml")), ids=lambda p: p.name)
def test_the_pod_monitor_finds_each_sidecar(apply, source):
    text = (ROOT / "deploy/monitoring/sidecar-pod-monitor.yaml").read_text()
    assert "created" in apply(text)
    monitor = yaml.safe_load(text)["spec"]
    pod = list(yaml.safe_load_all(source.read_text()))[-1]["spec"]["template"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    containers = pod["spec"]["initContainers"] + pod["spec"]["containers"]
    ports = {port["name"] for container in containers for port in container["ports"]}
    assert {endpoint["port"] for endpoint in monitor["podMetricsEndpoints"]} == ports


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("replicas=1", "or insecure=true"),
        ("token.secretName=t", "need tls.secretName"),
        ("replica=1", "replica"),
        ("engine.enabled=true", "needs engine.model"),
        (f"{ENGINE},autoscaling.enabled=true", "are for a pool"),
        ("insecure=true,image.digest=latest", "digest"),
    ],
)
def test_values_that_cannot_work_are_refused(setting, reason):
    with pytest.raises(AssertionError, match=f"(?s)\n.*{reason}"):
        helm("--set", setting)


@pytest.mark.parametrize("setting", ["insecure=true", ENGINE])
def test_the_usual_values_reach_their_objects(apply, setting):
    term = {"matchExpressions": [{"key": "gpu", "operator": "Exists"}]}
    of_the_pod = {
        "affinity": {
            "nodeAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}
            }
        },
        "priorityClassName": "urgent",
        "runtimeClassName": "nvidia",
        "topologySpreadConstraints": [
            {"maxSkew": 2, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
            | {"labelSelector": {"matchLabels": {"tier": "1"}}}
        ],
    }
    digest, mount = "sha256:" + "0" * 64, {"name": "more", "mountPath": "/more"}
    values = of_the_pod | {
        "fullnameOverride": "masks",
        "image": {"digest": digest, "pullPolicy": "Always"},
        "serviceAccount": {"create": True, "annotations": {"role": "reader"}},
        "annotations": {"owner": "a: b"},
        "podAnnotations": {"scrape": "true"},
        "podLabels": {"tier": "1", "app.kubernetes.io/name": "lost"},
        "commonLabels": {"team": "serving"},
        "strategy": {"type": "Recreate"},
        "extraVolumes": [{"name": "more", "emptyDir": {}}],
        "extraVolumeMounts": [mount],
    }
    manifest = helm("--set", setting, "--values=-", input=json.dumps(values))
    objects = by_kind(manifest)
    assert apply(manifest).count("/masks created") == len(objects)
    assert {each["metadata"]["labels"]["team"] for each in objects.values()} == {"serving"}
    assert objects["ServiceAccount"]["metadata"]["annotations"] == {"role": "reader"}
    deployment = objects["Deployment"]
    assert deployment["metadata"]["annotations"] == {"owner": "a: b"}
    assert deployment["spec"]["strategy"] == {"type": "Recreate"}
    about, pod = (deployment["spec"]["template"][key] for key in ("metadata", "spec"))
    assert (about["annotations"], about["labels"]["tier"]) == ({"scrape": "true"}, "1")
    assert {key: pod[key] for key in of_the_pod} == of_the_pod
    assert pod["serviceAccountName"] == "masks"
    daemon = [*pod.get("initContainers", ()), *pod["containers"]][0]
    assert (daemon["image"], daemon["imagePullPolicy"]) == (f"maskd@{digest}", "Always")
    assert mount in daemon["volumeMounts"]


@pytest.mark.parametrize(
    ("name", "flag", "is_shadow"),
    [("vllm", "--scheduler-cls=", True), ("small", "--grammar-backend=maskd", False)],
)
def test_the_chart_wires_an_engine_to_its_sidecar(monkeypatch, name, flag, is_shadow):
    objects = by_kind(rendered(CHART / f"examples/{name}.yaml"))
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    [daemon], [engine] = pod["initContainers"], pod["containers"]
    assert (daemon["restartPolicy"], "readinessProbe" in daemon) == ("Always", False)
    for variable in engine["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    options, settings = Options.from_environment(), settings_of(daemon)
    assert (settings.listen, options.shadow) == ((options.target,), is_shadow)
    assert daemon["volumeMounts"][0] in engine["volumeMounts"]
    assert any(argument.startswith(flag) for argument in engine["args"])
    [port], [served] = engine["ports"], objects["Service"]["spec"]["ports"]
    assert served["targetPort"] == port["name"]
    assert f"--port={port['containerPort']}" in engine["args"]
    # The engine downloads its model.
    assert objects["NetworkPolicy"]["spec"]["policyTypes"] == ["Ingress"]


def test_the_chart_has_the_alerts_and_scrapes_the_daemon_under_their_job():
    objects = by_kind(rendered(CHART / "examples/vllm.yaml"))
    alerts = yaml.safe_load((ROOT / "deploy/monitoring/alerts.yaml").read_text())
    assert objects["PrometheusRule"]["spec"] == alerts
    assert objects["PrometheusRule"]["metadata"]["labels"]["release"] == "prometheus"
    endpoints = objects["PodMonitor"]["spec"]["podMetricsEndpoints"]
    jobs = {each["port"]: each["relabelings"][0]["replacement"] for each in endpoints}
    assert jobs == {"metrics": "maskd", "http": "vllm"}


def settings_of(container):
    return read_settings(make_parser().parse_args(container["args"]), {})


def serves(image, arguments, mounts, env, probes):
    with subprocess.Popen(image.command(arguments, mounts, env), stderr=subprocess.PIPE) as daemon:
        try:
            assert json.loads(daemon.stderr.readline())["message"] == "ready"
            for probe in probes:
                run(*image.command(probe, mounts, env, entrypoint=False))
            port = ["nsenter", f"--net=/proc/{daemon.pid}/ns/net", "python3", "-c"]
            page = "import urllib.request as u; print(u.urlopen('http://127.0.0.1:9464').read())"
            assert "maskd_build_info" in run(*port, page)
        finally:
            daemon.terminate()
        assert daemon.wait(30) == 0


def daemon_container(source):
    [pod] = [
        d["spec"]["template"]["spec"]
        for d in yaml.safe_load_all(rendered(source))
        if d and d["kind"] == "Deployment"
    ]
    [container] = [
        c for c in pod.get("initContainers", []) + pod["containers"] if c["name"] == "maskd"
    ]
    return container


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.name)
def test_the_memory_limit_covers_the_sizing_in_the_manual(source):
    container = daemon_container(source)
    settings = settings_of(container)
    limits = container["resources"]["limits"]
    is_given = any(flag.startswith("--workers") for flag in container["args"])
    workers = settings.workers if is_given else int(limits["cpu"]) // 2
    need = (5 << 28) + settings.cache_bytes + settings.compilers * settings.compile_memory
    assert read_size(limits["memory"]) >= need + workers * settings.worker_memory


def test_the_small_profile_requests_what_it_takes():
    container = daemon_container(CHART / "examples/small.yaml")
    flags = yaml.safe_load((CHART / "examples/small.yaml").read_text())["extraArgs"]
    taken = dict(sizing.measure(flags, corpus.built_in()))
    print(f"\nMiB of the small profile: {taken}")
    assert 50 < max(taken.values()) < read_size(container["resources"]["requests"]["memory"]) >> 20


def test_the_chart_lets_traces_reach_a_collector():
    source = CHART / "examples/autoscaled.yaml"
    [policy] = [d for d in yaml.safe_load_all(rendered(source)) if d["kind"] == "NetworkPolicy"]
    assert {"port": 4317} in policy["spec"]["egress"][0]["ports"]
    assert daemon_container(source)["env"][0]["name"] == "OTEL_EXPORTER_OTLP_ENDPOINT"


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.name)
def test_the_daemon_starts_with_what_is_rendered(request, volume, source):
    container = daemon_container(source)
    image = request.getfixturevalue(
        "cuda_image" if container["image"].endswith("-cuda") else "image"
    )
    mounts = {mount["mountPath"]: volume() for mount in container["volumeMounts"]}
    env = [f"{entry['name']}={entry['value']}" for entry in container.get("env", ())]
    if tls := mounts.get("/etc/maskd/tls"):
        authority = trustme.CA()
        leaf = authority.issue_cert("maskd.default.svc")
        for name, pem in {
            "ca.crt": authority.cert_pem,
            "tls.crt": leaf.cert_chain_pems[0],
            "tls.key": leaf.private_key_pem,
        }.items():
            pem.write_to_path(tls / name)
    if tokens := mounts.get("/etc/maskd/token"):
        (tokens / "token").write_text("secret")
    if "--cuda" in container["args"]:
        # The real CuPy finds no GPU here, so a stand-in then says that there is one.
        refused = subprocess.run(
            image.command(container["args"], mounts, env), capture_output=True, timeout=60
        )
        assert b"--cuda: cudaError" in refused.stderr
        mounts["/stand-in"] = volume()
        (mounts["/stand-in"] / "cupy/cuda").mkdir(parents=True)
        (mounts["/stand-in"] / "cupy/__init__.py").touch()
        (mounts["/stand-in"] / "cupy/cuda/runtime.py").write_text("def getDeviceCount(): return 1")
        env.append("PYTHONPATH=/stand-in")
    probes = [value["exec"]["command"] for key, value in container.items() if key.endswith("Probe")]
    serves(image, container["args"], mounts, env, probes)


def test_the_compose_file_is_valid_and_its_daemon_starts(image, volume):
    config = json.loads(
        run("docker-compose", "--file", ROOT / "deploy/compose.yaml", "config", "--format=json")
    )
    service = config["services"]["maskd"]
    mounts = {mount["target"]: volume() for mount in service["volumes"]}
    serves(image, service["command"], mounts, [], [image.config["Healthcheck"]["Test"][1:]])
