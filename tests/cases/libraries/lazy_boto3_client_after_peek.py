"""Must work: a boto3 client is made on first use, and the main process has looked at dataset[0]."""

import functools
import os

os.environ.update(
    AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy", AWS_EC2_METADATA_DISABLED="true"
)

import boto3

from safeloader import DataLoader


class ByNone:
    def __init__(self):
        self._client = None

    def __len__(self):
        return 2

    def __getitem__(self, i):
        if self._client is None:
            self._client = boto3.client("s3", region_name="eu-west-1")
        return f"{self._client.meta.region_name}/{i}"  # no request is made


class ByProperty:
    @functools.cached_property
    def client(self):
        return boto3.client("s3", region_name="eu-west-1")

    def __len__(self):
        return 2

    def __getitem__(self, i):
        return f"{self.client.meta.region_name}/{i}"


if __name__ == "__main__":
    for dataset in (ByNone(), ByProperty()):
        assert dataset[0] == "eu-west-1/0"
        got = next(iter(DataLoader(dataset, batch_size=2, num_workers=1)))
        assert [*got] == ["eu-west-1/0", "eu-west-1/1"], got
    print("OK")
