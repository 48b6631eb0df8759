"""A real S3 server, SeaweedFS, on the switch."""

import json
from contextlib import suppress

from tests.hosts.network import eventually, require

PORT = 8333
BUCKET = "runs"
KEYS = ("owner", "keeper")
_NO_DELETES = {
    "Effect": "Deny",
    "Principal": "*",
    "Action": "s3:DeleteObject",
    "Resource": f"arn:aws:s3:::{BUCKET}/*",
    "Condition": {"StringEquals": {"aws:username": "keeper"}},
}
# It leaves sockets in /tmp, so its own disk is put there. The program may be below /tmp itself.
_ON_OWN_DISK = 'exec 3<"$(command -v weed)"; mount --bind "$0" /tmp; exec /proc/self/fd/3 "$@"'


def start(switch):
    """Its keys are "owner", and "keeper", which cannot delete."""
    require("weed")
    identities = [
        {
            "name": name,
            "credentials": [{"accessKey": name, "secretKey": "secret"}],
            "actions": ["Read", "Write", "List", *(["Admin"] if name == "owner" else [])],
        }
        for name in KEYS
    ]
    (switch.shared / "s3.json").write_text(json.dumps({"identities": identities}))
    switch.run("cp", switch.shared / "s3.json", switch.disk)
    switch.start(
        *("unshare", "--mount", "bash", "-ec", _ON_OWN_DISK, switch.disk),
        *("server", f"-ip={switch.address}", "-dir=/tmp", "-master.telemetry=false"),
        *("-s3", f"-s3.port={PORT}", "-s3.config=/tmp/s3.json"),
        *("-master.volumeSizeLimitMB=64", "-volume.max=32"),
        TMPDIR="/tmp",
    )
    switch.submit(_make_bucket, switch.address)()


def uri(address, key, path):
    """With keys and a region in the URI, the client asks nobody else for them."""
    options = f"endpoint_override={address}:{PORT}&scheme=http&region=us-east-1"
    return f"s3://{key}:secret@{BUCKET}/{path}?{options}"


def can_delete(address, key):
    from pyarrow.fs import FileSystem

    fs, path = FileSystem.from_uri(uri(address, key, f"probe-{key}"))
    fs.open_output_stream(path).close()
    try:
        fs.delete_file(path)
    except OSError as error:
        assert "ACCESS_DENIED" in str(error), error
        return False
    return True


def _make_bucket(address):
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    client = boto3.client(
        "s3",
        endpoint_url=f"http://{address}:{PORT}",
        region_name="us-east-1",
        aws_access_key_id="owner",
        aws_secret_access_key="secret",
    )

    def succeeds(request, **arguments):
        with suppress(BotoCoreError, ClientError):
            return request(Bucket=BUCKET, **arguments)

    eventually(lambda: succeeds(client.create_bucket), "the S3 server")
    eventually(lambda: succeeds(client.put_object, Key="ready", Body=b"x" * 2**16), "a volume")
    policy = {"Version": "2012-10-17", "Statement": [_NO_DELETES]}
    client.put_bucket_policy(Bucket=BUCKET, Policy=json.dumps(policy))
