"""A real MinIO server with one bucket."""

import socket
import subprocess
from contextlib import contextmanager
from os import environ

from tests.support.conda import installed

BUCKET = "s3://weights"


@contextmanager
def minio_server(folder, host="127.0.0.1"):
    """Gives the variables that a client needs."""
    program = installed("minio", ["minio-server=2025.01.20.14.49.07"]) / "minio"
    with socket.create_server((host, 0)) as probe:
        address = f"{host}:{probe.getsockname()[1]}"
    (folder / "minio/weights").mkdir(parents=True)
    settings = {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": "store-password"}
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [program, "server", "--address", address, "--certs-dir", folder / "certs", folder / "minio"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environ | settings, **output) as server:
        try:
            assert any("API:" in line for line in server.stdout)
            yield {
                "AWS_ACCESS_KEY_ID": settings["MINIO_ROOT_USER"],
                "AWS_SECRET_ACCESS_KEY": settings["MINIO_ROOT_PASSWORD"],
                "AWS_ENDPOINT_URL": f"http://{address}",
                "AWS_EC2_METADATA_DISABLED": "true",
            }
        finally:
            server.kill()
