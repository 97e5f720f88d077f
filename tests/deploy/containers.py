"""Building the image with buildah, and running it as a container runtime would, in namespaces."""

import json
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
BASE = "maskd-test-base"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout.strip()


def make_base():
    """Debian with Python, since a base image may be out of reach."""
    if run("buildah", "images", "--quiet", "--filter", f"reference={BASE}"):
        return
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        run("debootstrap", "--variant=minbase", "--include=python3-venv", "bookworm", folder)
        run("sh", "-c", f"rm -rf {folder}/var/cache/apt/archives/* {folder}/var/lib/apt/lists/*")
        container = run("buildah", "from", "scratch")
        run("buildah", "add", container, folder, "/")
        run(
            "buildah",
            "config",
            "--env",
            "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            container,
        )
        run("buildah", "commit", "--rm", container, BASE)


def build(name, *flags):
    options = ["--isolation=chroot", "--pull-never", "--format=docker", "--layers", f"--tag={name}"]
    options += [f"--build-arg=BASE={BASE}", f"--volume={CERTIFICATES}:{CERTIFICATES}:ro"]
    with tempfile.NamedTemporaryFile("w") as config:
        # pip inside gets the same sources as pip outside.
        config.write(f"[global]\ncert = {CERTIFICATES}\n")
        if index := os.environ.get("PIP_INDEX_URL"):
            config.write(f"index-url = {index}\n")
            options.append(f"--build-arg=UV_DEFAULT_INDEX={index}")
        config.flush()
        options.append(f"--volume={config.name}:/etc/pip.conf:ro")
        run("buildah", "bud", *options, *flags, ROOT)


class Image:
    def __init__(self, name):
        self._container = run("buildah", "from", "--pull-never", name)
        self.root = Path(run("buildah", "mount", self._container))
        self.config = json.loads(run("buildah", "inspect", "--type=image", name))["Docker"][
            "config"
        ]

    def remove(self):
        run("buildah", "rm", self._container)

    def command(self, arguments, mounts, env=(), entrypoint=True):
        """With a read-only root, the image's user, and a network of its own."""
        root = shlex.quote(str(self.root))
        script = ["ip link set lo up"]
        for inside in mounts:
            (self.root / inside.lstrip("/")).mkdir(parents=True, exist_ok=True)
        script += [f"mount --bind {root} {root}", f"mount -o remount,bind,ro {root}"]
        script += [f"mount --rbind /{name} {root}/{name}" for name in ("dev", "proc", "sys")]
        script.append(f"mount -t tmpfs -o size=64m tmpfs {root}/dev/shm")
        script += [f"mount --bind {outside} {root}{inside}" for inside, outside in mounts.items()]
        arguments = [*self.config["Entrypoint"] * entrypoint, *arguments]
        inside = ["/usr/bin/env", "-i", *self.config["Env"], *env, *arguments]
        script.append(f"exec chroot --userspec={self.config['User']} {root} {shlex.join(inside)}")
        return ["unshare", "--mount", "--net", "sh", "-ec", "\n".join(script)]
