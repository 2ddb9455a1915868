"""Compose projects on a real engine."""

import json
import os
import shutil
import subprocess
import uuid

import yaml
from support import PATIENCE, wait_for

from difffl.launcher.compose.places import service_name

BUILD_SECONDS = 900
HOST_USER = 4321
"""Neither root nor the nodes' user."""


def why_no_engine():
    if not shutil.which("docker"):
        return "Docker is not installed"
    for words, problem in [(["info"], "no Docker engine answers"), (["compose", "version"], "Compose v2 is missing")]:
        if subprocess.run(["docker", *words], capture_output=True, timeout=60).returncode:
            return problem
    return None


def docker(*words, status=0, seconds=PATIENCE, **options):
    done = subprocess.run(["docker", *map(str, words)], capture_output=True, text=True, timeout=seconds, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


class Project:
    """The Compose file of a site's net.json, under a name of its own."""

    def __init__(self, site, base):
        self._site, self.name, self._ups = site, f"test-{uuid.uuid4().hex[:12]}", []
        self.image, self.out = f"difffl-{self.name}", "runs/net-compose"
        self.environment = os.environ | {
            "COMPOSE_PROJECT_NAME": self.name,
            "DIFFFL_BASE_IMAGE": base,
            # The base has its torch, so this index is never asked.
            "DIFFFL_TORCH_INDEX": "http://127.0.0.1:9/simple",
        }

    def write(self, document, *words):
        os.chown(self._site.write(document), HOST_USER, HOST_USER)
        self._site.run("difffl", "compose", "net.json", "--out", "docker-compose.yml", *words)

    def write_scripted(self, document):
        """Lets the nodes read the holds of tiny.py, and note their rounds."""
        self.write(document)
        self._site.pin_script()
        self._site.folder.chmod(0o777)
        shared = {"volumes": [f"{self._site.folder}:{self._site.folder}"]}
        services = {service_name(str(id)): dict(shared) for id in document["nodes"]}
        (self._site / "docker-compose.override.yml").write_text(yaml.dump({"services": services}))

    def compose(self, *words, **options):
        return docker("compose", *words, cwd=self._site.folder, env=self.environment, **options)

    def up(self):
        """Returns once the image is built."""
        self._log = self._site.folder.parent / f"up-{len(self._ups)}.log"
        with self._log.open("w") as log:
            options = {"cwd": self._site.folder, "env": self.environment, "stdin": subprocess.DEVNULL}
            self._ups.append(subprocess.Popen(["docker", "compose", "up"], stdout=log, stderr=log, **options))
        return self.says("Attaching to", BUILD_SECONDS)

    @property
    def output(self):
        return self._log.read_text()

    def says(self, text, seconds=PATIENCE):
        wait_for(lambda: self._ups[-1].poll() is not None or text in self.output, lambda: self.output, seconds)
        assert text in self.output
        return self

    def ends(self, status=0):
        wait_for(lambda: self._ups[-1].poll() is not None, lambda: f"the end of:\n{self.output}")
        assert self._ups[-1].returncode == status, self.output
        return self

    def container(self, service):
        return f"{self.name}-{service}-1"

    def inspect(self, service):
        return json.loads(docker("inspect", self.container(service)))[0]

    def launch_locally(self):
        """Inside the image, since the same bytes need the same torch. Returns the models."""
        folder = self._site.folder
        there = ["--volume", f"{folder}:{folder}", "--workdir", folder, "--user", "0", "--network", "none"]
        command = ["difffl-launch", "net.json", "--out", "local", "--set", "training.threads=1"]
        docker("run", "--rm", *there, self.image, *command)
        return self._site.models("local")

    def remove(self):
        for up in self._ups:
            up.kill()
            up.wait(PATIENCE)
        if (self._site / "docker-compose.yml").exists():
            self.compose("down", "--volumes", "--rmi", "all", "--timeout", "1")
