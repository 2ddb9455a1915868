"""A base image for the Dockerfile that needs no image registry: Debian, with Python and CPU torch from conda-forge."""

import hashlib
import os
import shutil
import ssl
import subprocess
import tempfile
from pathlib import Path

TAG = f"difffl-stand-in:{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]}"
_PACKAGES = ["python=3.12", "pip", "pytorch=*=cpu*", "torchvision=*=cpu*"]
_PREFIX = "/opt/python"
_CERTIFICATES = "/etc/host-certificates.pem"


def is_made():
    return subprocess.run(["docker", "image", "inspect", TAG], capture_output=True, timeout=60).returncode == 0


def why_unavailable():
    lacking = [tool for tool in ("debootstrap", "micromamba", "unshare") if not shutil.which(tool)]
    lacking += ["root"] * (os.geteuid() != 0)
    return f"a stand-in base image needs {' and '.join(lacking)}" if lacking and not is_made() else None


def make():
    """It is kept for the next run."""
    if is_made():
        return TAG
    with tempfile.TemporaryDirectory(prefix="difffl-base-") as scratch:
        root = Path(scratch, "root")
        run_with_own_mounts("debootstrap", "--variant=minbase", "bookworm", root)
        create = ["micromamba", "create", "--yes", "--override-channels", "--channel", "conda-forge"]
        _run(*create, "--prefix", f"{root}{_PREFIX}", "--relocate-prefix", _PREFIX, *_PACKAGES)
        settings = [f"ENV PATH={_PREFIX}/bin:/usr/sbin:/usr/bin"]
        # The package index may be a mirror that only this machine's certificates vouch for.
        if certificates := ssl.get_default_verify_paths().cafile:
            shutil.copy(certificates, f"{root}{_CERTIFICATES}")
            settings.append(f"ENV PIP_CERT={_CERTIFICATES}")
        _run("tar", "--create", "--file", f"{scratch}/root.tar", "--directory", root, ".")
        _run("docker", "import", *(f"--change={each}" for each in settings), f"{scratch}/root.tar", TAG)
    return TAG


def run_with_own_mounts(*words, seconds=900):
    """debootstrap mounts /proc and /sys in its target. Should it be killed, removing that must not reach them."""
    _run("unshare", "--mount", "--propagation=private", "--pid", "--fork", "--kill-child", *words, seconds=seconds)


def _run(*words, seconds=900):
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=seconds)
    assert done.returncode == 0, done.stdout[-4000:]


if __name__ == "__main__":
    print(make())
