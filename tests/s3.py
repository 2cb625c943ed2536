"""A moto server on loopback, which mocks S3 and the other AWS services."""

import logging
import os
import threading
import uuid
from contextlib import contextmanager
from unittest.mock import patch

from mcbert_ray.storage.path import StoragePath


def get_aws_environment(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-west-2",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class MockS3Server:
    """A moto server that responds with status 503 while `is_unavailable` is set."""

    def __init__(self):
        from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto_app, self.is_unavailable = DomainDispatcherApplication(create_backend_app), False
        self.http_server = make_server("127.0.0.1", 0, self._handle_request, threaded=True)
        self.environment = get_aws_environment(self.http_server.server_port)

    def create_bucket(self):
        import boto3

        bucket_name = f"runs-{uuid.uuid4().hex[:8]}"
        boto3.Session().client("s3", region_name="us-east-1").create_bucket(Bucket=bucket_name)
        return StoragePath.parse(f"s3://{bucket_name}")

    def _handle_request(self, environ, start_response):
        if not self.is_unavailable:
            return self._moto_app(environ, start_response)
        start_response("503 Service Unavailable", [("Content-Length", "0")])
        return []


@contextmanager
def run_s3_server():
    """Yield a `MockS3Server`, set as the AWS endpoint of this process and its subprocesses."""
    s3_server = MockS3Server()
    threading.Thread(target=s3_server.http_server.serve_forever, daemon=True).start()
    try:
        with patch.dict(os.environ, s3_server.environment):
            yield s3_server
    finally:
        s3_server.http_server.shutdown()
