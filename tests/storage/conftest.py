import json
import secrets
import shutil
import socket
from contextlib import suppress

import fsspec
import pytest
from huggingface_hub import constants

from quantship.system.machine import free_port
from quantship.system.processes import guarded

from support import hub as stand_in
from support.installing import conda_program
from support.places import S3_KEY, S3_SECRET, InAFolder, InFileSystem, OnTheHub
from support.project import Project, wait_for


@pytest.fixture(scope="session")
def endpoint(tmp_path_factory):
    folder, weed = tmp_path_factory.mktemp("s3"), conda_program("weed", "seaweedfs")
    keys = [{"accessKey": S3_KEY, "secretKey": S3_SECRET}]
    user = {"name": S3_KEY, "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    options = ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": folder, "s3": "true"}
    options |= {"s3.config": folder / "users.json", "s3.port.iceberg": 0, "volume.max": 50}
    options |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 64}

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
            return True

    with guarded(
        [weed, "server", *(f"-{name}={value}" for name, value in options.items())], cwd=folder
    ):
        wait_for(listens)
        yield f"http://127.0.0.1:{ports['s3.port']}"


@pytest.fixture
def s3(endpoint, monkeypatch):
    variables = {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": S3_KEY, "SECRET_ACCESS_KEY": S3_SECRET}
    for name, value in (variables | {"EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    import s3fs

    system = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
    system.makedirs("models", exist_ok=True)
    return system


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The stand-in, for child processes and for this one, whose client has read its variables."""
    with stand_in.running(tmp_path / "hf") as running:
        for name, value in running.variables.items():
            monkeypatch.setenv(name, value)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, running.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", running.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", running.variables["HF_HUB_CACHE"])
        yield running


@pytest.fixture(params=["folder", "bucket", "hub"])
def place(request, tmp_path):
    """Each kind of destination. The quick bucket is fsspec's own, in memory."""
    name = f"bot-{secrets.token_hex(4)}"
    if request.param == "folder":
        return InAFolder(tmp_path / name)
    if request.param == "hub":
        return OnTheHub(f"hf://acme/{name}", request.getfixturevalue("hub"))
    if request.param == "s3":
        return InFileSystem(f"s3://models/{name}", request.getfixturevalue("s3"))
    return InFileSystem(f"memory://{name}", fsspec.filesystem("memory"))


@pytest.fixture
def shop(kites, tmp_path):
    """A project that has the kites model, with `good` as its adapter."""
    folder = shutil.copytree(kites, tmp_path / "shop")
    shutil.copytree(folder / "good", folder / "adapter")
    return Project(folder)
